//! Changes to a webhook's own container, each of which can be made in both directions.

use serde_json::{Value, json};

use super::record::Slot;
use crate::tools::manifest::value::{list_mut, set};
use crate::tools::manifest::{ContainerPort, PortRef, Workload, handler_port_pointers};

pub(super) fn container_mut<'v>(workload: &'v mut Value, name: &str) -> Option<&'v mut Value> {
    workload.pointer_mut(&Workload(workload).pod().container_pointer(name)?)
}

pub(super) fn port_mut<'v>(container: &'v mut Value, wanted: PortRef<'_>) -> Option<&'v mut Value> {
    list_mut(container, "/ports").find(|port| ContainerPort(port).is(wanted))
}

/// Gives a port another name or another number, in the container's probes and hooks too.
pub(super) fn change_port(container: &mut Value, from: PortRef<'_>, to: PortRef<'_>) {
    if let Some(port) = port_mut(container, from) {
        set(port, if to.name().is_some() { "name" } else { "containerPort" }, to);
    }
    for pointer in handler_port_pointers() {
        if let Some(port) = container.pointer_mut(&pointer).filter(|port| **port == Value::from(from)) {
            *port = to.into();
        }
    }
}

/// Changes the number in each flag or variable that is spelt so. A flag may have it in its next word.
pub(super) fn restate(container: &mut Value, spelling: &str, from: u16, to: u16) {
    let mut follows_flag = false;
    let mut restate_word = |word: &str| {
        let (name, bare) = (word.split('=').next().unwrap_or_default(), word.trim_end());
        if bare.is_empty() {
            return word.to_owned();
        }
        let states = if word.contains('=') { name == spelling } else { follows_flag };
        follows_flag = bare == spelling;
        if states { renumber(word, from, to) } else { word.to_owned() }
    };
    for field in ["/command", "/args"] {
        for argument in list_mut(container, field) {
            if let Value::String(text) = argument {
                *text = text.split_inclusive(char::is_whitespace).map(&mut restate_word).collect();
            }
        }
    }
    for variable in list_mut(container, "/env").filter(|variable| is_named(variable, spelling)) {
        if let Some(Value::String(value)) = variable.get_mut("value") {
            *value = renumber(value, from, to);
        }
    }
}

/// The port is the last number in an address.
pub(super) fn renumber(text: &str, from: u16, to: u16) -> String {
    let (head, tail) = text.split_at(text.trim_end_matches(|c: char| !c.is_ascii_digit()).len());
    let start = head.trim_end_matches(|c: char| c.is_ascii_digit());
    if head.strip_prefix(start) == Some(&from.to_string()) { format!("{start}{to}{tail}") } else { text.to_owned() }
}

pub(super) fn is_named(item: &Value, name: &str) -> bool {
    item.get("name").is_some_and(|found| found == name)
}

/// Fills a container's list or map, which need not exist yet. Returns what it was.
pub(super) fn fill(container: &mut Value, field: &str, empty: Value, put: impl FnOnce(&mut Value)) -> Slot {
    let slot = container.get(field).map_or(Slot::Absent, |old| if old.is_null() { Slot::Null } else { Slot::Present });
    if slot != Slot::Present {
        set(container, field, empty);
    }
    container.get_mut(field).map(put);
    slot
}

/// Undoes [`fill`], but keeps whatever else has come to live there.
pub(super) fn vacate(container: &mut Value, field: &str, slot: Slot, take: impl FnOnce(&mut Value)) {
    let Some(value) = container.get_mut(field) else { return };
    take(value);
    match slot {
        _ if !is_empty(value) => {}
        Slot::Absent => set(container, field, Value::Null),
        Slot::Null => *value = Value::Null,
        Slot::Present => {}
    }
}

pub(super) fn is_empty(value: &Value) -> bool {
    [json!([]), json!({})].contains(value)
}

/// `stem`, or `stem-2` and so on: the first that is free.
pub(super) fn free_name(stem: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut names = (1..).map(|number| if number == 1 { stem.to_owned() } else { format!("{stem}-{number}") });
    names.find(|name| !is_taken(name)).unwrap_or_default()
}
