//! A schema's `pattern`, where our engine is known to read it as Go's does.

use regex_lite::Regex;

#[derive(Debug)]
pub(crate) struct Pattern(Regex);

impl Pattern {
    /// `None` if it uses any syntax beyond what the two agree on.
    pub fn new(pattern: &str) -> Option<Self> {
        is_common_syntax(pattern).then(|| Regex::new(pattern).ok()).flatten().map(Self)
    }

    /// Whether Go would find no match. False where regex-lite may differ, since it folds case in ASCII only and takes
    /// a vertical tab for a space, or may be slow, since it costs the pattern's length times the text's.
    pub fn surely_misses(&self, text: &str) -> bool {
        let pattern = self.0.as_str();
        let is_comparable = (text.is_ascii() || !pattern.contains("(?i")) && !text.contains('\x0b');
        is_comparable && text.len() * pattern.len() < 1 << 22 && !self.0.is_match(text)
    }
}

fn is_common_syntax(pattern: &str) -> bool {
    let (mut rest, mut in_class) = (pattern.chars(), false);
    while let Some(c) = rest.next() {
        let ahead = rest.as_str();
        let agrees = match c {
            // regex-lite takes `\<`, `\>` and `\b{…}` for the edges of a word.
            '\\' => rest.next().is_some_and(|escaped| {
                (escaped.is_ascii_punctuation() && !"<>".contains(escaped)) || "dDwWsSfnrtAz".contains(escaped)
            }),
            '[' => !std::mem::replace(&mut in_class, true) && !ahead.trim_start_matches('^').starts_with(']'),
            ']' => std::mem::take(&mut in_class),
            // regex-lite reads `&&`, `--` and `~~` as operations on sets.
            '&' | '-' | '~' if in_class => !ahead.starts_with(c),
            _ if in_class => true,
            // Go takes anything else in braces for text.
            '{' => ahead.split_once('}').is_some_and(|(counts, _)| {
                let is_count = |text: &str| text.parse::<u16>().is_ok_and(|count| count.to_string() == text);
                counts
                    .split_once(',')
                    .map_or(is_count(counts), |(least, most)| is_count(least) && (most.is_empty() || is_count(most)))
            }),
            '(' => !ahead.starts_with('?') || ["?:", "?i)", "?i:"].iter().any(|start| ahead.starts_with(start)),
            _ => true,
        };
        if !agrees {
            return false;
        }
    }
    pattern.is_ascii() || !pattern.contains("(?i")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_syntax_that_is_known_to_agree_is_enforced() {
        for pattern in [r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", r"^\d{1,3}(?:\.\d{2,})*$", r"(?i)^[^\]]\+$"] {
            assert!(Pattern::new(pattern).is_some_and(|pattern| pattern.surely_misses("!!")), "{pattern}");
        }
        for pattern in
            [r"\<a", r"a\b{end}", "a{1, 2}", "a{,2}", "a{01}", "[a&&b]", "[+--]", "[[a]]", "(?x)a b", r"\x41", r"\Qa\E"]
        {
            assert!(Pattern::new(pattern).is_none(), "{pattern}");
        }
        assert!(!Pattern::new(r"^\S+$").unwrap().surely_misses("a\x0bb"));
    }
}
