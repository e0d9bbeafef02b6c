//! Finds where a string or a container ends, many bytes at a time, without checking what is in it.
//!
//! Each bit of a mask stands for one byte of a block.

use wide::u8x16;

const BLOCK: usize = 64;
const EVEN: u64 = 0x5555_5555_5555_5555;

/// How many bytes come before the first quote, backslash or control character.
#[inline(always)]
pub(super) fn plain(bytes: &[u8]) -> usize {
    // Most strings end within one lane.
    match bytes.first_chunk().map_or(0, marks) {
        0 => long_plain(bytes),
        marks => marks.trailing_zeros() as usize,
    }
}

#[inline(never)]
fn long_plain(bytes: &[u8]) -> usize {
    let (lanes, tail) = bytes.as_chunks();
    match lanes.iter().map(marks).enumerate().find(|(_, marks)| *marks != 0) {
        Some((index, marks)) => index * 16 + marks.trailing_zeros() as usize,
        None => lanes.len() * 16 + tail.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..0x20)).count(),
    }
}

/// The quotes, backslashes and control characters.
#[inline(always)]
fn marks(lane: &[u8; 16]) -> u32 {
    let lane = u8x16::from_array(*lane);
    let control = (lane & u8x16::splat(0xe0)).simd_eq(u8x16::splat(0));
    (lane.simd_eq(u8x16::splat(b'"')) | lane.simd_eq(u8x16::splat(b'\\')) | control).to_bitmask()
}

/// The index of the closing quote, in what follows an opening one.
#[inline(never)]
pub(super) fn string(bytes: &[u8]) -> Option<usize> {
    let mut escapes = Escapes::default();
    find(bytes, |block| {
        Some(block.mask(b'"') & !escapes.next(block)).filter(|&quotes| quotes != 0).map(u64::trailing_zeros)
    })
}

/// The index of the closing bracket, in what follows an opening one.
#[inline(never)]
pub(super) fn container(bytes: &[u8]) -> Option<usize> {
    let (mut escapes, mut in_string, mut depth) = (Escapes::default(), 0_u64, 1_u64);
    find(bytes, |block| {
        // A byte is in a string if an odd number of quotes have come by then.
        let quotes = block.mask(b'"') & !escapes.next(block);
        let quoted = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |parity, shift| parity ^ (parity << shift)) ^ in_string;
        in_string = (quoted >> 63).wrapping_neg();
        if quoted == u64::MAX {
            return None;
        }
        // `[` and `{` differ in one bit, and so do their closers.
        let folded = Block(block.0.map(|lane| lane | u8x16::splat(0x20)));
        let (opens, closes) = (folded.mask(b'{') & !quoted, folded.mask(b'}') & !quoted);
        if depth > u64::from(closes.count_ones()) {
            depth = depth + u64::from(opens.count_ones()) - u64::from(closes.count_ones());
            return None;
        }
        let mut brackets = opens | closes;
        while brackets != 0 {
            let at = brackets.trailing_zeros();
            depth = depth + 2 * ((opens >> at) & 1) - 1;
            if depth == 0 {
                return Some(at);
            }
            brackets &= brackets - 1;
        }
        None
    })
}

#[inline(always)]
fn find(bytes: &[u8], mut look: impl FnMut(Block) -> Option<u32>) -> Option<usize> {
    let (blocks, tail) = bytes.as_chunks::<BLOCK>();
    let mut padded = [0; BLOCK];
    for index in 0..=blocks.len() {
        let block = blocks.get(index).unwrap_or_else(|| {
            padded.iter_mut().zip(tail).for_each(|(slot, byte)| *slot = *byte);
            &padded
        });
        if let Some(at) = look(Block::new(block)) {
            return Some(index * BLOCK + at as usize);
        }
    }
    None
}

#[derive(Clone, Copy)]
struct Block([u8x16; 4]);

impl Block {
    #[inline(always)]
    fn new(bytes: &[u8; BLOCK]) -> Self {
        let lanes = bytes.as_chunks::<16>().0;
        Self(std::array::from_fn(|index| u8x16::from_array(lanes.get(index).copied().unwrap_or_default())))
    }

    #[inline(always)]
    fn mask(self, byte: u8) -> u64 {
        self.0
            .iter()
            .rev()
            .fold(0, |mask, lane| (mask << 16) | u64::from(lane.simd_eq(u8x16::splat(byte)).to_bitmask()))
    }
}

/// Follows backslashes from block to block.
#[derive(Default)]
struct Escapes {
    /// 1 if the last block ended with a backslash that escapes this one's first byte.
    carry: u64,
}

impl Escapes {
    /// The bytes, other than backslashes, that come after a run of an odd number of backslashes.
    #[inline(always)]
    fn next(&mut self, block: Block) -> u64 {
        let backslashes = block.mask(b'\\') & !self.carry;
        let starts = backslashes & !(backslashes << 1);
        // Adding a run's first bit to it moves that bit just past its end. The run is odd if the parity changed.
        let past_even = backslashes.wrapping_add(starts & EVEN) & !backslashes & !EVEN;
        let (sum, overflows) = backslashes.overflowing_add(starts & !EVEN);
        past_even | (sum & !backslashes & EVEN) | std::mem::replace(&mut self.carry, overflows.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ends_are_found_whatever_falls_on_the_edge_of_a_block() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..20_000 {
            let mut text = || {
                (0..random.usize(..150))
                    .map(|_| random.choice(['\\', '\\', '\\', '"', '}', '[', 'a', '\n']).unwrap())
                    .collect::<String>()
            };
            let (first, second) = (json!(text()), json!({text(): [text(), {"a": [[]]}]}));
            let following = |value: &serde_json::Value| format!("{value}, \"]}}").into_bytes().split_off(1);
            assert_eq!(string(&following(&first)), Some(first.to_string().len() - 2));
            assert_eq!(container(&following(&second)), Some(second.to_string().len() - 2));
        }
        assert_eq!((string(b"open\\\""), container(b"\"]\"")), (None, None));
    }
}
