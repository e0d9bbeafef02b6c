//! Tells quick work from work that a server should not do on its runtime, and how much memory that may take.

use std::sync::LazyLock;

use memchr::memchr_iter;
use memchr::memmem::{self, Finder};

use crate::verdict::COPY_LIMIT;

/// Up to these sizes, work takes a fraction of a millisecond whatever the bytes are.
const SMALL_REQUEST: usize = 128 * 1024;
const SMALL_PATCH: usize = 16 * 1024;

/// What a check holds at most for each JSON value in the request and the patch, and for each byte of them. The limits
/// of the checks end one before it takes `MOST_BYTES`. `benches/load` holds the sidecar to these.
const BYTES_PER_VALUE: usize = 384;
const BYTES_PER_BYTE: usize = 3;
const MOST_BYTES: usize = 112 << 20;

/// Escapes that could spell a key or a verb.
const ESCAPES: [&str; 2] = ["\\u006", "\\u007"];

/// A result, or what is left to do for it.
pub(crate) enum Work<'a, T> {
    Done(T),
    /// With the most memory that it takes, in bytes.
    Large(usize, Box<dyn FnOnce() -> T + Send + 'a>),
}

impl<T> Work<'_, T> {
    /// Does the rest on this thread.
    pub fn finish(self) -> T {
        match self {
            Self::Done(result) => result,
            Self::Large(_, work) => work(),
        }
    }
}

pub(super) fn is_large(request: &[u8], patch: &[u8]) -> bool {
    !patch.is_empty() && (request.len() > SMALL_REQUEST || is_large_patch(patch))
}

/// A few copies can double an object many times over, so `from` counts, and so does any escape that could spell it.
fn is_large_patch(patch: &[u8]) -> bool {
    static SIGNS: LazyLock<[Finder<'_>; 3]> = LazyLock::new(|| ["\"from\"", ESCAPES[0], ESCAPES[1]].map(Finder::new));
    patch.len() > SMALL_PATCH || SIGNS.iter().any(|sign| sign.find(patch).is_some())
}

/// Every value but the outermost comes after a comma or an opening bracket, and a copy at most doubles them.
pub(super) fn memory_to_check(request: &[u8], patch: &[u8]) -> usize {
    let count = |text| [b',', b'{', b'['].map(|mark| memchr_iter(mark, text).count()).iter().sum::<usize>();
    let (values, bytes) = (count(request) + count(patch), request.len() + patch.len());
    let copies: usize = ["\"copy\""].iter().chain(&ESCAPES).map(|sign| memmem::find_iter(patch, sign).count()).sum();
    let growth = 2_usize.saturating_pow(copies.try_into().unwrap_or(u32::MAX));
    let with_copies = |size: usize| size.saturating_mul(growth).min(size + COPY_LIMIT);
    (with_copies(values) * BYTES_PER_VALUE + with_copies(bytes) * BYTES_PER_BYTE).min(MOST_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_large_however_it_is_spelt() {
        for key in ["from", r"\u0066rom", r"f\u0072om"] {
            assert!(is_large_patch(format!(r#"[{{"op":"copy","{key}":"/a","path":"/b"}}]"#).as_bytes()), "{key}");
        }
        assert!(!is_large_patch(br#"[{"op":"add","path":"/a","value":"\u003c"}]"#));
    }
}
