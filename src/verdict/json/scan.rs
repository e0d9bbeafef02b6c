//! Text in, tokens out: one pass, no recursion.

use super::{Kind, Token, skip};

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
        let mut cursor = Cursor { text, at: 0, strict: self.strict };
        let mut tokens = Vec::with_capacity((text.len() / 8 + 4).min(2048));
        // Where each open container's token is, and the closer of the one around it.
        let mut open: Vec<(usize, u8)> = Vec::with_capacity(16);
        let mut closer = 0;
        loop {
            let mut key = "";
            if closer == b'}' {
                cursor.expect(b'"')?;
                let token = cursor.string()?;
                key = token.text;
                tokens.push(token);
                cursor.expect(b':')?;
            }
            if tokens.len() > self.max_tokens {
                return Err(ScanError::Limit);
            }
            match cursor.next() {
                b'"' => tokens.push(cursor.string()?),
                b'{' | b'['
                    if self
                        .unread
                        .iter()
                        .any(|&(depth, name)| name.len() == key.len() && depth == open.len() && name == key) =>
                {
                    tokens.push(cursor.step_over()?)
                }
                b'{' | b'[' if open.len() == MAX_DEPTH => return Err(ScanError::Limit),
                bracket @ (b'{' | b'[') => {
                    tokens.push(cursor.since(cursor.at - 1, if bracket == b'{' { Kind::Map } else { Kind::List })?);
                    // In ASCII, each closer comes two after its opener.
                    if cursor.next() != bracket + 2 {
                        cursor.at -= 1;
                        open.push((tokens.len() - 1, std::mem::replace(&mut closer, bracket + 2)));
                        continue;
                    }
                }
                _ => tokens.push(cursor.literal()?),
            }
            loop {
                let next = cursor.next();
                if next == b',' && closer != 0 {
                    break;
                }
                let Some((start, outer)) = open.pop().filter(|_| next == closer) else {
                    return if closer == 0 && cursor.at > text.len() {
                        Ok(tokens)
                    } else {
                        Err(ScanError::Syntax(cursor.at - 1))
                    };
                };
                let span = (tokens.len() - start) as u32;
                if let Some(container) = tokens.get_mut(start) {
                    container.span = span;
                }
                closer = outer;
            }
        }
    }
}

/// Its methods are all inlined, and the slow paths take it by value, so that it can stay in registers.
struct Cursor<'a> {
    text: &'a str,
    at: usize,
    strict: bool,
}

impl<'a> Cursor<'a> {
    /// The next byte that is not white space, or 0 past the end.
    #[inline(always)]
    fn next(&mut self) -> u8 {
        loop {
            let byte = self.text.as_bytes().get(self.at).copied().unwrap_or(0);
            self.at += 1;
            if byte > b' ' || !matches!(byte, b' ' | b'\t' | b'\n' | b'\r') {
                return byte;
            }
        }
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Result<(), ScanError> {
        if self.next() == byte { Ok(()) } else { Err(ScanError::Syntax(self.at - 1)) }
    }

    /// After the opening quote.
    #[inline(always)]
    fn string(&mut self) -> Result<Token<'a>, ScanError> {
        let (start, rest) = (self.at, self.from(self.at));
        let plain = skip::plain(rest);
        let escaped = rest.get(plain) != Some(&b'"');
        self.at += match escaped {
            false => plain,
            true if self.strict => checked_string(rest, plain).map_err(|at| ScanError::Syntax(start + at))?,
            true => skip::string(rest).ok_or(ScanError::Syntax(self.text.len()))?,
        };
        let token = Token { escaped, ..self.since(start, Kind::String)? };
        self.at += 1;
        Ok(token)
    }

    /// After the opening bracket.
    #[inline(always)]
    fn step_over(&mut self) -> Result<Token<'a>, ScanError> {
        let start = self.at - 1;
        self.at += 1 + skip::container(self.from(self.at)).ok_or(ScanError::Syntax(self.text.len()))?;
        self.since(start, Kind::Unread)
    }

    /// After its first byte.
    #[inline(always)]
    fn literal(&mut self) -> Result<Token<'a>, ScanError> {
        let start = self.at - 1;
        let (kind, length) = match self.from(start) {
            [b't', b'r', b'u', b'e', ..] => (Kind::True, 4),
            [b'f', b'a', b'l', b's', b'e', ..] => (Kind::False, 5),
            [b'n', b'u', b'l', b'l', ..] => (Kind::Null, 4),
            other => (Kind::Number, number(other).ok_or(ScanError::Syntax(start))?),
        };
        self.at = start + length;
        self.since(start, kind)
    }

    #[inline(always)]
    fn since(&self, start: usize, kind: Kind) -> Result<Token<'a>, ScanError> {
        self.text.get(start..self.at).map(|text| Token::new(kind, text)).ok_or(ScanError::Syntax(start))
    }

    #[inline(always)]
    fn from(&self, start: usize) -> &'a [u8] {
        self.text.as_bytes().get(start..).unwrap_or_default()
    }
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
                match random.bool() {
                    true => bytes[at] = *random.choice(b"{}[]\",:\\01e.- \n\x01u").unwrap(),
                    false => drop(bytes.remove(at)),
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
    fn depth_is_a_limit_and_not_a_syntax_error() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(Scan::STRICT.read(&nested(MAX_DEPTH)).is_ok());
        assert_eq!(Scan::STRICT.read(&nested(100_000)).unwrap_err(), ScanError::Limit);
    }
}
