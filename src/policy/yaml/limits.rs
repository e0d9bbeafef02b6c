//! How much input we take. Memory goes by the number of values, of which a few bytes can make very many.

use super::text::{Error, line_at};

/// The most bytes that a stream may have, both as written and with its aliases expanded.
pub(crate) const MAX_INPUT: usize = 64 << 20;
/// Manifests have over 16 bytes for each value.
pub(super) const MAX_VALUES: usize = MAX_INPUT / 16;
pub(super) const TOO_MANY_VALUES: &str = "there are over 4 million values";
/// An object of 1.5 MB, the most that etcd stores, has far fewer in any one list or map.
pub(super) const MAX_ENTRIES: usize = 500_000;
pub(super) const TOO_MANY_ENTRIES: &str = "a list or a map has over 500,000 entries";
pub(super) const MAX_ALIASED_VALUES: usize = 250_000;

/// Counts the values of JSON before it is parsed.
pub(super) fn check_json(text: &str) -> Result<(), Error> {
    let (mut values, mut open, mut in_string, mut bytes) = (0, Vec::new(), false, text.bytes().enumerate());
    while let Some((at, byte)) = bytes.next() {
        match (in_string, byte) {
            (true, b'\\') => drop(bytes.next()),
            (_, b'"') => in_string = !in_string,
            (false, b'[' | b'{') => open.push(1_usize),
            (false, b']' | b'}') => drop(open.pop()),
            (false, b',') => open.last_mut().into_iter().for_each(|entries| *entries += 1),
            _ => continue,
        }
        values += usize::from(!in_string && matches!(byte, b'[' | b'{' | b','));
        let is_too_long = open.last().is_some_and(|&entries| entries > MAX_ENTRIES);
        if is_too_long || values > MAX_VALUES {
            let cause = if is_too_long { TOO_MANY_ENTRIES } else { TOO_MANY_VALUES }.to_owned();
            return Err(Error { document: 1, line: line_at(text.as_bytes(), at), cause });
        }
    }
    Ok(())
}
