//! JSON pointers: writing them, and reading them as the apiserver does.

use std::borrow::Cow;

use json_patch::jsonptr::Token;

use super::json::Step;

pub(crate) fn child(pointer: &str, key: &str) -> String {
    format!("{pointer}/{}", Token::new(key).encoded())
}

pub(crate) fn of<'a>(steps: impl IntoIterator<Item = Step<'a>>) -> String {
    let segment = |step| match step {
        Step::Key(key) => child("", &key),
        Step::Index(index) => format!("/{index}"),
    };
    steps.into_iter().map(segment).collect()
}

/// The keys of a pointer. Unlike RFC 6901, the apiserver ignores what stands before the first slash, and a stray `~`.
pub(super) fn segments(pointer: &str) -> impl Iterator<Item = Cow<'_, str>> {
    pointer.split(['/']).skip(1).map(|segment| {
        if segment.as_bytes().contains(&b'~') {
            Cow::Owned(segment.replace("~1", "/").replace("~0", "~"))
        } else {
            Cow::Borrowed(segment)
        }
    })
}
