//! What the scanner makes of one value.

use std::borrow::Cow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Null,
    True,
    False,
    Number,
    String,
    List,
    Map,
    /// A list or map that was stepped over. Its text can be scanned when someone needs it.
    Unread,
}

/// One value, or one key. A container's token is followed by those of its contents.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Token<'a> {
    /// As written, less a string's quotes. Of a list or map that was read, just the opening bracket.
    pub text: &'a str,
    /// How many tokens this value takes, itself included.
    pub span: u32,
    /// For a map, a summary of its keys.
    pub keys: Keys,
    pub kind: Kind,
    /// `text` holds escapes.
    pub escaped: bool,
    /// The patch wrote this value, or went into it.
    pub touched: bool,
    /// The text ended inside this container.
    pub cut_off: bool,
}

impl<'a> Token<'a> {
    pub fn new(kind: Kind, text: &'a str) -> Self {
        Self { text, span: 1, keys: Keys::NONE, kind, escaped: false, touched: false, cut_off: false }
    }

    /// What this key adds to its map.
    #[inline]
    pub fn as_key(&self) -> Keys {
        if self.escaped { Keys::ANY } else { Keys::of(self.text) }
    }

    #[inline]
    pub(super) fn is(&self, text: &str) -> bool {
        if self.escaped {
            return unescape(self.text) == text;
        }
        // The first byte nearly always settles it, with no call to compare the rest.
        self.text.as_bytes().first() == text.as_bytes().first() && self.text == text
    }
}

/// Which keys a map may have, as one bit for each. Most fields that the rules ask for are absent, and this says so
/// without a search.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Keys(u64);

impl Keys {
    pub const NONE: Keys = Keys(0);
    pub(super) const ANY: Keys = Keys(u64::MAX);

    #[inline]
    pub fn of(key: &str) -> Self {
        let first = key.as_bytes().first().copied().unwrap_or(0);
        Self(1 << ((key.len() * 5 + usize::from(first)) % 64))
    }

    #[inline]
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub fn may_have(self, key: &str) -> bool {
        self.0 & Self::of(key).0 != 0
    }
}

pub(super) fn unescape(text: &str) -> Cow<'_, str> {
    if !text.contains('\\') {
        return Cow::Borrowed(text);
    }
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((plain, escape)) = rest.find('\\').and_then(|at| rest.split_at_checked(at)) {
        out.push_str(plain);
        let (decoded, length) = match (unit(escape), escape.as_bytes().get(1)) {
            (Some(first), _) => {
                match char::decode_utf16([first].into_iter().chain(escape.get(6..).and_then(unit))).next() {
                    Some(Ok(decoded)) => (decoded, 6 * decoded.len_utf16()),
                    _ => (char::REPLACEMENT_CHARACTER, 6),
                }
            }
            (_, Some(b'n')) => ('\n', 2),
            (_, Some(b'r')) => ('\r', 2),
            (_, Some(b't')) => ('\t', 2),
            (_, Some(b'b')) => ('\u{8}', 2),
            (_, Some(b'f')) => ('\u{c}', 2),
            (_, Some(&other @ (b'"' | b'\\' | b'/'))) => (char::from(other), 2),
            _ => ('\\', 1),
        };
        out.push(decoded);
        rest = escape.get(length..).unwrap_or_default();
    }
    out.push_str(rest);
    Cow::Owned(out)
}
