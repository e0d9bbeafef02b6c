//! Text in, tokens out: one pass, no recursion.

use std::borrow::Cow;

use super::skip;

pub(crate) const MAX_DEPTH: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScanError {
    /// Not JSON from this byte on.
    Syntax(usize),
    /// Nested too deeply, or too many values to hold.
    Limit,
}

/// How to read a document.
#[derive(Clone, Copy)]
pub(crate) struct Scan {
    /// Check the inside of strings. Text that the apiserver wrote is taken on trust, which is much faster.
    pub strict: bool,
    /// Members to leave [`Kind::Unread`], each with the depth of its map (the outermost is 1).
    pub unread: &'static [(usize, &'static str)],
    pub max_tokens: usize,
}

impl Scan {
    /// For what a webhook wrote. The limit holds a patch of 140,000 operations in 24 MB.
    pub const STRICT: Scan = Scan { strict: true, unread: &[], max_tokens: 1_000_000 };
    /// For what the apiserver wrote. The largest object that etcd stores has about 150,000 tokens.
    pub const TRUSTED: Scan = Scan { strict: false, unread: &[], max_tokens: 400_000 };

    pub fn read<'a>(self, text: &'a str) -> Result<Vec<Token<'a>>, ScanError> {
        let mut tokens = Vec::with_capacity((text.len() / 8 + 4).min(2048));
        self.fill(text, &mut tokens).map(|()| tokens)
    }

    /// Reads as far as the text is JSON, and closes what is open there. A key may be left without a value.
    pub fn read_start<'a>(self, text: &'a str) -> Vec<Token<'a>> {
        let mut tokens = Vec::with_capacity(64);
        let _ = self.fill(text, &mut tokens);
        let end = tokens.len();
        for (start, token) in tokens.iter_mut().enumerate().filter(|(_, token)| token.span == 0) {
            *token = Token { span: (end - start) as u32, keys: Keys::ANY, cut_off: true, ..*token };
        }
        tokens
    }

    /// A container has no span until it is closed.
    fn fill<'a>(self, text: &'a str, tokens: &mut Vec<Token<'a>>) -> Result<(), ScanError> {
        let mut cursor = Cursor { rest: text, length: text.len(), strict: self.strict };
        let unread = self.unread.iter().fold(Keys::NONE, |keys, (_, name)| keys.with(Keys::of(name)));
        let (mut inner, mut outer) = (Open::TOP, Vec::with_capacity(16));
        loop {
            let mut key = "";
            if inner.closer == b'}' {
                cursor.expect(b'"')?;
                let token = cursor.string()?;
                key = token.text;
                inner.keys = inner.keys.with(token.as_key());
                tokens.push(token);
                cursor.expect(b':')?;
            }
            if tokens.len() > self.max_tokens {
                return Err(ScanError::Limit);
            }
            match cursor.peek() {
                b'"' => {
                    cursor.expect(b'"')?;
                    tokens.push(cursor.string()?);
                }
                b'{' | b'[' if unread.may_have(key) && self.unread.contains(&(outer.len(), key)) => {
                    tokens.push(cursor.step_over()?);
                }
                b'{' | b'[' if outer.len() == MAX_DEPTH => return Err(ScanError::Limit),
                bracket @ (b'{' | b'[') => {
                    let (kind, closer) = if bracket == b'{' { (Kind::Map, b'}') } else { (Kind::List, b']') };
                    let token = cursor.take(1, kind)?;
                    let is_empty = cursor.eat(closer);
                    tokens.push(Token { span: is_empty.into(), ..token });
                    if !is_empty {
                        let opened = Open { start: tokens.len() - 1, closer, keys: Keys::NONE };
                        outer.push(std::mem::replace(&mut inner, opened));
                        continue;
                    }
                }
                _ => tokens.push(cursor.literal()?),
            }
            while inner.closer == 0 || !cursor.eat(b',') {
                let Some(around) = outer.pop() else { return cursor.end() };
                cursor.expect(inner.closer)?;
                let span = (tokens.len() - inner.start) as u32;
                if let Some(container) = tokens.get_mut(inner.start) {
                    (container.span, container.keys) = (span, inner.keys);
                }
                inner = around;
            }
        }
    }
}

/// A container whose end is still to come.
#[derive(Clone, Copy)]
struct Open {
    /// The index of the container's token.
    start: usize,
    closer: u8,
    keys: Keys,
}

impl Open {
    /// Stands for the open container while the scanner is outside all of them.
    const TOP: Open = Open { start: 0, closer: 0, keys: Keys::NONE };
}

/// The scanner's position in the text. Its methods are all inlined, so that it can stay in registers.
struct Cursor<'a> {
    rest: &'a str,
    /// The length of the whole text.
    length: usize,
    strict: bool,
}

impl<'a> Cursor<'a> {
    /// Moves past white space, and returns the byte there, or 0 at the end.
    #[inline(always)]
    fn peek(&mut self) -> u8 {
        if self.rest.as_bytes().first().is_some_and(|&byte| byte <= b' ') {
            self.rest = past_space(self.rest);
        }
        self.rest.as_bytes().first().copied().unwrap_or(0)
    }

    /// Moves past an ASCII character, if that comes next.
    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let mark = char::from(byte & 0x7f);
        let rest = self.rest.strip_prefix(mark).or_else(|| (self.peek() == byte).then(|| self.rest.get(1..)).flatten());
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Result<(), ScanError> {
        if self.eat(byte) { Ok(()) } else { Err(self.error(0)) }
    }

    #[inline(always)]
    fn end(&mut self) -> Result<(), ScanError> {
        self.peek();
        if self.rest.is_empty() { Ok(()) } else { Err(self.error(0)) }
    }

    /// Reads a string whose opening quote has been read.
    #[inline(always)]
    fn string(&mut self) -> Result<Token<'a>, ScanError> {
        let plain = skip::plain(self.rest.as_bytes());
        if let Some((text, after)) = self.rest.split_at_checked(plain)
            && let Some(rest) = after.strip_prefix('"')
        {
            self.rest = rest;
            return Ok(Token::new(Kind::String, text));
        }
        let length = if self.strict {
            checked_string(self.rest.as_bytes(), plain).map_err(|at| self.error(at))?
        } else {
            skip::string(self.rest.as_bytes()).ok_or(self.error(self.rest.len()))?
        };
        let token = Token { escaped: true, ..self.take(length, Kind::String)? };
        self.expect(b'"').map(|()| token)
    }

    /// Moves past the list or map that starts here, and leaves its contents unread.
    #[inline(always)]
    fn step_over(&mut self) -> Result<Token<'a>, ScanError> {
        let inside = skip::container(self.rest.as_bytes().get(1..).unwrap_or_default());
        self.take(inside.ok_or(self.error(self.rest.len()))? + 2, Kind::Unread)
    }

    #[inline(always)]
    fn literal(&mut self) -> Result<Token<'a>, ScanError> {
        let (kind, length) = match self.rest.as_bytes() {
            [b't', b'r', b'u', b'e', ..] => (Kind::True, 4),
            [b'f', b'a', b'l', b's', b'e', ..] => (Kind::False, 5),
            [b'n', b'u', b'l', b'l', ..] => (Kind::Null, 4),
            other => (Kind::Number, number(other).ok_or(self.error(0))?),
        };
        self.take(length, kind)
    }

    #[inline(always)]
    fn take(&mut self, length: usize, kind: Kind) -> Result<Token<'a>, ScanError> {
        let (text, rest) = self.rest.split_at_checked(length).ok_or(self.error(0))?;
        self.rest = rest;
        Ok(Token::new(kind, text))
    }

    #[inline(always)]
    fn error(&self, ahead: usize) -> ScanError {
        ScanError::Syntax(self.length - self.rest.len() + ahead)
    }
}

#[inline(always)]
fn past_space(text: &str) -> &str {
    // Python's encoder writes one space, and Go's writes none.
    match text.strip_prefix(' ') {
        Some(rest) if rest.as_bytes().first().is_some_and(|&byte| byte > b' ') => rest,
        _ => past_indentation(text),
    }
}

#[cold]
fn past_indentation(text: &str) -> &str {
    let spaces = text.bytes().take_while(|byte| matches!(byte, b' ' | b'\t' | b'\n' | b'\r')).count();
    text.get(spaces..).unwrap_or_default()
}

/// The index of a string's closing quote, or else of what may not be in a string, going on from `at`.
fn checked_string(bytes: &[u8], mut at: usize) -> Result<usize, usize> {
    loop {
        at += skip::plain(bytes.get(at..).unwrap_or_default());
        at += match bytes.get(at..).unwrap_or_default() {
            [b'"', ..] => return Ok(at),
            [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
            [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) => 6,
            _ => return Err(at),
        };
    }
}

/// The length of the number that `bytes` start with.
fn number(bytes: &[u8]) -> Option<usize> {
    fn past_digits(bytes: &[u8]) -> Option<&[u8]> {
        bytes
            .get(bytes.iter().take_while(|byte| byte.is_ascii_digit()).count()..)
            .filter(|rest| rest.len() < bytes.len())
    }
    let unsigned = bytes.strip_prefix(b"-").unwrap_or(bytes);
    let mut rest = unsigned.strip_prefix(b"0").or_else(|| past_digits(unsigned))?;
    if let [b'.', fraction @ ..] = rest {
        rest = past_digits(fraction)?;
    }
    if let [b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..] = rest {
        rest = past_digits(exponent)?;
    }
    Some(bytes.len() - rest.len())
}

// What the scanner makes of one value.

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
    const ANY: Keys = Keys(u64::MAX);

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::json::Json;

    #[test]
    fn agrees_with_serde_json_on_damaged_documents() {
        let sound =
            br#"{"a": [1, -0.5e+3, true, null, {}], "long key that passes a word": "x\n\u00e9\\\" and on", "b": [[]]}"#;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let mut bytes = sound.to_vec();
            for _ in 0..random.usize(1..3) {
                let at = random.usize(..bytes.len());
                if random.bool() {
                    bytes[at] = *random.choice(b"{}[]\",:\\01e.- \n\x01u").unwrap();
                } else {
                    bytes.remove(at);
                }
            }
            let text = String::from_utf8(bytes).unwrap();
            let expected = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
            assert_eq!(Scan::STRICT.read(&text).is_ok(), expected, "{text}");
            if expected {
                let texts = |scan: Scan| scan.read(&text).unwrap().iter().map(|token| token.text).collect::<Vec<_>>();
                assert_eq!(texts(Scan::TRUSTED), texts(Scan::STRICT), "{text}");
            }
        }
    }

    #[test]
    fn steps_over_named_members_at_their_depth_only() {
        let scan = Scan { unread: &[(1, "skip")], ..Scan::TRUSTED };
        let tokens = scan.read(r#"{"skip": {"a": "}\\"}, "in": {"skip": [1]}}"#).unwrap();
        assert_eq!(Json(&tokens).get("skip").raw(), r#"{"a": "}\\"}"#);
        assert_eq!(Json(&tokens).at(&["in", "skip"]).kind(), Kind::List);
    }

    #[test]
    fn the_start_of_a_document_is_read_wherever_it_is_cut() {
        let text = r#"{"a": {"b": 1}, "c": {"d": [true, "x"], "e": null}} and more"#;
        for end in 0..=text.len() {
            let tokens = Scan::STRICT.read_start(&text[..end]);
            let (a, d) = (Json(&tokens).get("a"), Json(&tokens).at(&["c", "d"]));
            assert_eq!((a.has("b"), a.exists() && !a.is_cut_off()), (end >= 13, end >= 14), "{end}");
            assert_eq!(d.items().count(), usize::from(end >= 32) + usize::from(end >= 37), "{end}");
        }
    }

    #[test]
    fn depth_is_a_limit_and_not_a_syntax_error() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(Scan::STRICT.read(&nested(MAX_DEPTH)).is_ok());
        assert_eq!(Scan::STRICT.read(&nested(100_000)).unwrap_err(), ScanError::Limit);
    }
}
