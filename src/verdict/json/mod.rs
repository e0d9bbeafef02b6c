//! JSON as Go reads it, held as a flat list of tokens that borrow from the text.
//!
//! `serde_json::Value` loses what the apiserver acts on: repeated keys, the spelling of numbers and
//! strings, lone surrogates. It also allocates for every node, and most of a review is never looked at.

mod scan;
mod skip;

use std::borrow::Cow;
use std::collections::HashSet;

use scan::unescape;
pub(crate) use scan::{Keys, Kind, MAX_DEPTH, Scan, ScanError, Token};

/// A value, or the absence of one. Reading what is not there gives Go's zero value, as decoding does.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Json<'a>(pub &'a [Token<'a>]);

/// One step from a container to a value in it.
#[derive(Clone)]
pub(crate) enum Step<'a> {
    Key(Cow<'a, str>),
    Index(usize),
}

impl<'a> Json<'a> {
    pub const ABSENT: Json<'static> = Json(&[]);

    /// An absent value counts as null.
    pub fn kind(self) -> Kind {
        self.0.first().map_or(Kind::Null, |token| token.kind)
    }

    pub fn exists(self) -> bool {
        !self.0.is_empty()
    }

    pub fn is_null(self) -> bool {
        self.kind() == Kind::Null
    }

    pub fn is_true(self) -> bool {
        self.kind() == Kind::True
    }

    /// Whether this is null, `""`, `[]` or `{}`.
    pub fn is_empty(self) -> bool {
        match self.kind() {
            Kind::Null => true,
            Kind::String => self.raw().is_empty(),
            Kind::List | Kind::Map => self.0.len() == 1,
            _ => false,
        }
    }

    pub fn touched(self) -> bool {
        self.0.first().is_some_and(|token| token.touched)
    }

    pub fn is_cut_off(self) -> bool {
        self.0.first().is_some_and(|token| token.cut_off)
    }

    pub fn raw(self) -> &'a str {
        self.0.first().map_or("", |token| token.text)
    }

    /// The string, or `""` for anything else.
    pub fn text(self) -> Cow<'a, str> {
        match self.0.first() {
            Some(token) if token.kind == Kind::String && token.escaped => unescape(token.text),
            Some(token) if token.kind == Kind::String => Cow::Borrowed(token.text),
            _ => Cow::Borrowed(""),
        }
    }

    /// The number, if it is written as an integer: Go does not take `80.0` for one.
    pub fn int(self) -> Option<i64> {
        (self.kind() == Kind::Number).then(|| self.raw().parse().ok()).flatten()
    }

    pub fn float(self) -> Option<f64> {
        (self.kind() == Kind::Number).then(|| self.raw().parse().ok()).flatten()
    }

    /// The field of that name. A null one is absent, as it is once Go has decoded it.
    pub fn get(self, key: &str) -> Json<'a> {
        let found = self.member(key);
        if found.is_null() { Json::ABSENT } else { found }
    }

    /// The first member of that name, null or not. The apiserver never repeats a key, and no rule
    /// is held against a patch that does.
    pub fn member(self, key: &str) -> Json<'a> {
        match self.0.split_first() {
            Some((map, contents)) if map.keys.may_have(key) => Self::search(contents, key),
            _ => Json::ABSENT,
        }
    }

    /// This is the hottest loop of the checks.
    #[inline(never)]
    fn search(mut rest: &'a [Token<'a>], key: &str) -> Json<'a> {
        while let [name, after @ ..] = rest
            && let Some((value, after)) = after.first().and_then(|value| after.split_at_checked(value.span as usize))
        {
            if (name.text.len() == key.len() || name.escaped) && name.is(key) {
                return Json(value);
            }
            rest = after;
        }
        Json::ABSENT
    }

    /// The member that Go keeps when a key is repeated.
    pub fn last_member(self, key: &str) -> Json<'a> {
        self.members().filter(|(name, _)| name.is(key)).last().map_or(Json::ABSENT, |(_, value)| value)
    }

    /// Whether this is that string.
    #[inline]
    pub fn is(self, text: &str) -> bool {
        self.0.first().is_some_and(|token| token.kind == Kind::String && token.is(text))
    }

    pub fn has(self, key: &str) -> bool {
        self.get(key).exists()
    }

    pub fn at(self, keys: &[&str]) -> Json<'a> {
        keys.iter().fold(self, |value, key| value.get(key))
    }

    pub fn items(self) -> Values<'a> {
        self.contents(Kind::List)
    }

    /// Keys and values in the order written, repeats included.
    pub fn members(self) -> impl Iterator<Item = (Json<'a>, Json<'a>)> + Clone + use<'a> {
        let mut contents = self.contents(Kind::Map);
        std::iter::from_fn(move || contents.next().zip(contents.next()))
    }

    fn contents(self, kind: Kind) -> Values<'a> {
        match self.0.split_first() {
            Some((first, rest)) if first.kind == kind => Values(rest),
            _ => Values(&[]),
        }
    }

    /// The way from here to a value, or to a key, somewhere inside.
    pub fn steps_to(self, target: Json<'a>) -> Vec<Step<'a>> {
        let holds = |value: Json<'a>| value.0.as_ptr_range().contains(&target.0.as_ptr());
        let mut steps = Vec::new();
        let mut here = self;
        loop {
            let item = here.items().enumerate().find(|(_, item)| holds(*item));
            let member = || here.members().find(|(key, value)| holds(*key) || holds(*value));
            let next = item.map(|(index, item)| (Step::Index(index), item));
            let Some((step, value)) = next.or_else(|| member().map(|(key, value)| (Step::Key(key.text()), value)))
            else {
                return steps;
            };
            steps.push(step);
            here = value;
        }
    }

    /// A value inside this one, with this one's lifetime; or this one, if it lies elsewhere.
    pub fn own(self, inner: Json<'_>) -> Json<'a> {
        let start = inner.0.first().and_then(|token| self.0.element_offset(token));
        start.and_then(|start| Values(self.0.get(start..)?).next()).unwrap_or(self)
    }

    pub fn repeats_a_key(self) -> bool {
        (0..self.0.len()).filter_map(|start| Values(self.0.get(start..)?).next()).any(|value| {
            let mut seen = HashSet::new();
            value.members().any(|(key, _)| !seen.insert(key.text()))
        })
    }
}

/// Values that follow one another in a token list.
#[derive(Clone)]
pub(crate) struct Values<'a>(&'a [Token<'a>]);

impl<'a> Iterator for Values<'a> {
    type Item = Json<'a>;

    #[inline]
    fn next(&mut self) -> Option<Json<'a>> {
        let (value, rest) = self.0.split_at_checked(self.0.first()?.span as usize)?;
        self.0 = rest;
        Some(Json(value))
    }
}

/// Bytes as text, with U+FFFD for broken UTF-8, which Go tolerates.
pub(crate) fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_decode_as_in_go() {
        let tokens = Scan::STRICT.read(r#"["a\n\u00e9\/", "\ud83d\ude00", "\ud800x", "\udc00\ud800\u0041"]"#).unwrap();
        let texts: Vec<_> = Json(&tokens).items().map(Json::text).collect();
        assert_eq!(texts, ["a\né/", "😀", "\u{fffd}x", "\u{fffd}\u{fffd}A"]);
    }

    #[test]
    fn keys_may_be_escaped_or_repeated_and_null_is_absent() {
        let tokens = Scan::STRICT.read(r#"{"a": 1, "\u0061": 2, "b": null}"#).unwrap();
        let json = Json(&tokens);
        assert_eq!(json.last_member("a").int(), Some(2));
        assert!(!json.has("b") && json.member("b").exists() && json.repeats_a_key());
    }

    #[test]
    fn a_value_is_found_again_by_its_pointer() {
        let tokens = Scan::STRICT.read(r#"{"x": 0, "a/b": [{}, {"c": true}]}"#).unwrap();
        let target = Json(&tokens).get("a/b").items().nth(1).unwrap().get("c");
        assert_eq!(crate::verdict::pointer::of(Json(&tokens).steps_to(target)), "/a~1b/1/c");
    }
}
