//! Mends a patch that fails only on missing parents, or on removing what is absent. It never guesses.

use std::borrow::Cow;

use bumpalo::Bump;
use serde_json::{Value, json};

use super::dialect::step;
use super::document::{self, Document};
use super::patch::{Failure, Operation, Verb, operations};
use crate::verdict::json::{Json, Kind, Step};
use crate::verdict::pointer::{self, segments};
use crate::verdict::types::Form;

/// The mended patch. `form` says what the schema has at the end of some keys, if it knows.
pub(in crate::verdict) fn mend<'a>(
    object: Json<'a>,
    patch: Json<'a>,
    arena: &'a Bump,
    form: &dyn Fn(&[Cow<'_, str>]) -> Option<Form>,
) -> Option<String> {
    let mut document = Document::new(object, arena);
    let mut mended = Vec::new();
    for operation in operations(patch) {
        let keys: Vec<_> = segments(operation.path.as_deref()?).collect();
        match operation.verb? {
            Verb::Test => {}
            Verb::Remove if is_plainly_absent(&mut document, &keys, form)? => continue,
            Verb::Remove => {}
            _ => mended.extend(create_parents(&mut document, &operation, &keys, form)?),
        }
        step(&mut document, &operation).ok()?;
        let mut text = String::new();
        document::write_json(operation.source, |raw, out| out.push_str(raw), &mut text);
        mended.push(text);
    }
    Some(format!("[{}]", mended.join(",")))
}

/// Adds what is missing above the operation's target, and returns the operations that do so.
fn create_parents(
    document: &mut Document<'_>,
    operation: &Operation<'_>,
    keys: &[Cow<'_, str>],
    form: &dyn Fn(&[Cow<'_, str>]) -> Option<Form>,
) -> Option<Vec<String>> {
    let mut added = Vec::new();
    if document.slot(operation.path.as_deref()?).err() != Some(Failure::NoParent) {
        return Some(added);
    }
    for depth in first_gap(document, keys)?..keys.len() {
        let (parent, rest) = keys.split_at_checked(depth)?;
        let empty = match (form(parent)?, rest) {
            (Form::Map, _) => json!({}),
            (Form::List, [index]) if operation.verb != Some(Verb::Replace) && (index == "-" || index == "0") => {
                json!([])
            }
            // A scalar here means that a key has an unescaped slash.
            _ => return None,
        };
        let path = to_pointer(parent);
        added.push(json!({"op": "add", "path": path, "value": empty}).to_string());
        document.slot(&path).ok()?.add(empty).ok()?;
    }
    Some(added)
}

/// Whether a removal's target is absent. `None` if it is, but the author may have meant something else.
fn is_plainly_absent(
    document: &mut Document<'_>,
    keys: &[Cow<'_, str>],
    form: &dyn Fn(&[Cow<'_, str>]) -> Option<Form>,
) -> Option<bool> {
    match document.slot(&to_pointer(keys)).and_then(|mut slot| Ok(slot.get()?.is_some())) {
        Ok(present) => return Some(!present),
        Err(Failure::NoParent) => {}
        Err(_) => return None,
    }
    let gap = first_gap(document, keys)?;
    (gap..keys.len()).all(|depth| keys.get(..depth).and_then(form) == Some(Form::Map)).then_some(true)
}

/// How many keys lead to the first map member that is missing or null.
fn first_gap(document: &mut Document<'_>, keys: &[Cow<'_, str>]) -> Option<usize> {
    for depth in 1..keys.len() {
        let path = to_pointer(keys.get(..depth)?);
        let mut slot = document.slot(&path).ok()?;
        let in_map = slot.parent.is_object();
        let leaf = match slot.get().ok()? {
            None | Some(Value::Null) => return in_map.then_some(depth),
            Some(Value::Number(leaf)) => Value::Number(leaf.clone()),
            Some(_) => continue,
        };
        if document.leaves.null(&leaf).is_some() {
            return in_map.then_some(depth);
        }
        if !matches!(document.leaves.get(&leaf)?.json.kind(), Kind::Map | Kind::List | Kind::Unread) {
            return None;
        }
    }
    None
}

fn to_pointer(keys: &[Cow<'_, str>]) -> String {
    pointer::of(keys.iter().map(|key| Step::Key(Cow::Borrowed(key))))
}
