//! Which entry a full table drops, so that one busy namespace cannot push the others out.

use std::cmp::Reverse;
use std::collections::HashMap;

/// The oldest entry of the namespace that has most. Each entry comes with its namespace and its time.
pub(super) fn first_to_drop<'e, Time: Ord, Entry>(
    entries: impl Iterator<Item = (&'e str, Time, Entry)> + Clone,
) -> Option<Entry> {
    let mut counts = HashMap::<_, usize>::new();
    entries.clone().for_each(|(namespace, ..)| *counts.entry(namespace).or_default() += 1);
    let ranked = entries.map(|(namespace, time, entry)| ((Reverse(counts.get(namespace)), time), entry));
    ranked.min_by(|a, b| a.0.cmp(&b.0)).map(|(_, entry)| entry)
}
