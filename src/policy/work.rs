//! Tells quick work from work that a server should not do on its runtime.

use std::ops::Deref;
use std::sync::LazyLock;

use memchr::memmem::Finder;

/// Up to these sizes, work takes a fraction of a millisecond whatever the bytes are.
const SMALL_TEXT: usize = 128 * 1024;
const SMALL_PATCH: usize = 16 * 1024;

/// A result, or what is left to do for it.
pub(crate) enum Work<'a, T> {
    Done(T),
    Large(Box<dyn FnOnce() -> T + Send + 'a>),
}

impl<'a, T> Work<'a, T> {
    pub(super) fn new(is_large: bool, work: impl FnOnce() -> T + Send + 'a) -> Self {
        if is_large { Self::Large(Box::new(work)) } else { Self::Done(work()) }
    }

    /// Work whose cost follows the length of one text.
    pub fn on(text: impl Deref<Target = [u8]> + Send + 'a, work: impl FnOnce(&[u8]) -> T + Send + 'a) -> Self {
        Self::new(is_large(&text), move || work(&text))
    }

    /// Does the rest on this thread.
    pub fn finish(self) -> T {
        match self {
            Self::Done(result) => result,
            Self::Large(work) => work(),
        }
    }
}

pub(super) fn is_large(text: &[u8]) -> bool {
    text.len() > SMALL_TEXT
}

/// A few copies can double an object many times over, so `from` counts, and so does any escape that could spell it.
pub(super) fn is_large_patch(patch: &[u8]) -> bool {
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
