//! Tells quick work from work that a server should not do on its runtime.

use std::sync::LazyLock;

use memchr::memmem::Finder;

/// Up to these sizes, work takes a fraction of a millisecond whatever the bytes are.
const SMALL_REQUEST: usize = 128 * 1024;
const SMALL_PATCH: usize = 16 * 1024;

/// A result, or what is left to do for it.
pub(crate) enum Work<'a, T> {
    Done(T),
    Large(Box<dyn FnOnce() -> T + Send + 'a>),
}

impl<T> Work<'_, T> {
    /// Does the rest on this thread.
    pub fn finish(self) -> T {
        match self {
            Self::Done(result) => result,
            Self::Large(work) => work(),
        }
    }
}

pub(super) fn is_large(request: &[u8], patch: &[u8]) -> bool {
    !patch.is_empty() && (request.len() > SMALL_REQUEST || is_large_patch(patch))
}

/// A few copies can double an object many times over, so `from` counts, and so does any escape that could spell it.
fn is_large_patch(patch: &[u8]) -> bool {
    static SIGNS: LazyLock<[Finder<'_>; 3]> = LazyLock::new(|| ["\"from\"", "\\u006", "\\u007"].map(Finder::new));
    patch.len() > SMALL_PATCH || SIGNS.iter().any(|sign| sign.find(patch).is_some())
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
