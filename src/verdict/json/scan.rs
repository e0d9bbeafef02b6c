//! Text in, tokens out: one pass, no recursion.

use super::{Kind, Token};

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
        let mut tokens = Vec::with_capacity((text.len() / 6 + 4).min(2048));
        // Where each open container's token is, and the byte that closes it.
        let mut open: Vec<(usize, u8)> = Vec::with_capacity(16);
        loop {
            let mut unread = false;
            if let Some((_, b'}')) = open.last() {
                let key = cursor.key()?;
                unread = self.unread.iter().any(|&(depth, name)| depth == open.len() && name == key.text);
                tokens.push(key);
            }
            let token = cursor.value(unread)?;
            tokens.push(token);
            if tokens.len() > self.max_tokens || open.len() > MAX_DEPTH {
                return Err(ScanError::Limit);
            }
            if let Kind::List | Kind::Map = token.kind {
                let closer = if token.kind == Kind::Map { b'}' } else { b']' };
                if !cursor.eat(closer) {
                    open.push((tokens.len() - 1, closer));
                    continue;
                }
            }
            loop {
                let Some(&(start, closer)) = open.last() else {
                    return if cursor.peek().is_none() { Ok(tokens) } else { Err(cursor.error()) };
                };
                if cursor.eat(b',') {
                    break;
                }
                if !cursor.eat(closer) {
                    return Err(cursor.error());
                }
                let span = (tokens.len() - start) as u32;
                if let Some(container) = tokens.get_mut(start) {
                    container.span = span;
                }
                open.pop();
            }
        }
    }
}

struct Cursor<'a> {
    text: &'a str,
    at: usize,
    strict: bool,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn key(&mut self) -> Result<Token<'a>, ScanError> {
        if !self.eat(b'"') {
            return Err(self.error());
        }
        let key = self.string()?;
        if self.eat(b':') { Ok(key) } else { Err(self.error()) }
    }

    #[inline(always)]
    fn value(&mut self, unread: bool) -> Result<Token<'a>, ScanError> {
        let first = self.peek().ok_or(self.error())?;
        let start = self.at;
        self.at += 1;
        let kind = match first {
            b'"' => return self.string(),
            b'{' | b'[' if unread => self.step_over()?,
            b'{' => Kind::Map,
            b'[' => Kind::List,
            b't' => self.word(b"rue", Kind::True)?,
            b'f' => self.word(b"alse", Kind::False)?,
            b'n' => self.word(b"ull", Kind::Null)?,
            _ => {
                self.at = start;
                self.number()?
            }
        };
        Ok(Token::new(kind, self.text.get(start..self.at).ok_or(self.error())?))
    }

    #[inline(always)]
    fn string(&mut self) -> Result<Token<'a>, ScanError> {
        let start = self.at;
        let escaped = self.pass_string()?;
        let text = self.text.get(start..self.at - 1).ok_or(self.error())?;
        Ok(Token { escaped, ..Token::new(Kind::String, text) })
    }

    /// Moves past the closing quote, and says whether the string may hold escapes.
    #[inline(always)]
    fn pass_string(&mut self) -> Result<bool, ScanError> {
        // Most strings are short and plain, and end within a few words of eight bytes.
        for _ in 0..8 {
            let Some(word) = self.rest().first_chunk() else { break };
            let plain = plain_bytes(*word);
            self.at += plain;
            match word.get(plain) {
                Some(b'"') => {
                    self.at += 1;
                    return Ok(false);
                }
                Some(_) => break,
                None => {}
            }
        }
        if self.strict { self.pass_checked_string() } else { self.pass_trusted_string().map(|()| true) }
    }

    fn pass_checked_string(&mut self) -> Result<bool, ScanError> {
        let mut escaped = false;
        loop {
            while let Some(8) = self.rest().first_chunk().map(|word| plain_bytes(*word)) {
                self.at += 8;
            }
            self.at += self.rest().iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..0x20)).count();
            self.at += match self.rest() {
                [b'"', ..] => {
                    self.at += 1;
                    return Ok(escaped);
                }
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) => 6,
                _ => return Err(self.error()),
            };
            escaped = true;
        }
    }

    fn pass_trusted_string(&mut self) -> Result<(), ScanError> {
        loop {
            let rest = self.rest();
            let quote = memchr::memchr(b'"', rest).ok_or(ScanError::Syntax(self.text.len()))?;
            self.at += quote + 1;
            if rest.iter().take(quote).rev().take_while(|&&byte| byte == b'\\').count() % 2 == 0 {
                return Ok(());
            }
        }
    }

    /// Moves past the bracket that matches the one just passed.
    fn step_over(&mut self) -> Result<Kind, ScanError> {
        let mut depth = 1_usize;
        while depth > 0 {
            let byte = *self.text.as_bytes().get(self.at).ok_or(self.error())?;
            self.at += 1;
            match byte {
                b'"' => drop(self.pass_string()?),
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                _ => {}
            }
        }
        Ok(Kind::Unread)
    }

    fn word(&mut self, rest: &[u8], kind: Kind) -> Result<Kind, ScanError> {
        if !self.rest().starts_with(rest) {
            return Err(self.error());
        }
        self.at += rest.len();
        Ok(kind)
    }

    fn number(&mut self) -> Result<Kind, ScanError> {
        self.eat_any(b"-");
        if !self.eat_any(b"0") {
            self.digits()?;
        }
        if self.eat_any(b".") {
            self.digits()?;
        }
        if self.eat_any(b"eE") {
            self.eat_any(b"+-");
            self.digits()?;
        }
        Ok(Kind::Number)
    }

    fn digits(&mut self) -> Result<(), ScanError> {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 { Err(self.error()) } else { Ok(()) }
    }

    fn eat_any(&mut self, bytes: &[u8]) -> bool {
        let found = self.rest().first().is_some_and(|byte| bytes.contains(byte));
        self.at += usize::from(found);
        found
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    /// Skips white space, and returns the byte after it.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.as_bytes().get(self.at)? {
                b' ' | b'\t' | b'\n' | b'\r' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    #[inline(always)]
    fn rest(&self) -> &'a [u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }

    fn error(&self) -> ScanError {
        ScanError::Syntax(self.at)
    }
}

/// How many bytes come before the first quote, backslash or control character; 8 if there is none.
#[inline(always)]
fn plain_bytes(word: [u8; 8]) -> usize {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let word = u64::from_le_bytes(word);
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word;
    let marks =
        below(word ^ (ONES * u64::from(b'"')), 1) | below(word ^ (ONES * u64::from(b'\\')), 1) | below(word, 0x20);
    (marks & (ONES * 0x80)).trailing_zeros() as usize / 8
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
