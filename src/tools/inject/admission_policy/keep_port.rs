//! `--keep-port` in a policy: the argument or variable that states the webhook's port is found by its text.

use serde_json::Value;

use super::cel::{self, literal};
use super::containers::{change_port, is_port, port_field};
use crate::tools::inject::edit;
use crate::tools::inject::record::Moved;
use crate::tools::manifest::{Container, PortRef};

/// The conditions that the pod must meet, and the lists of operations. `webhook` is the container's expression.
pub(super) fn restate(webhook: &str, original: Container<'_>, from: u16, moved: &Moved) -> [Vec<String>; 2] {
    let mut restated: Value = original.0.clone();
    edit::restate(&mut restated, &moved.setting, from, moved.to);
    let (mut conditions, mut operations) = (Vec::new(), Vec::new());

    let before = [""].into_iter().chain(original.command_line());
    for ((old, new), before) in original.command_line().zip(Container(&restated).command_line()).zip(before) {
        if old == new {
            continue;
        }
        // A number in a word of its own is told from others by the flag before it.
        let after_flag = format!(" && i > 0 && {webhook}.words[i - 1] == {}", literal(before));
        let is_it = format!("w == {}{}", literal(old), if old.contains(&moved.setting) { "" } else { &after_flag });
        let length = format!("size({webhook}.spec.?command.orValue([]))");
        let path =
            format!(r#"{webhook}.path + (i < {length} ? "/command/" + string(i) : "/args/" + string(i - {length}))"#);
        conditions.push(format!("{webhook}.words.exists(i, w, {is_it})"));
        operations
            .push(format!("{webhook}.words.transformList(i, w, {is_it},\n  {})", cel::replace(&path, &literal(new))));
    }
    let variables = original.variables().zip(Container(&restated).variables());
    for ((name, old), (_, new)) in variables.filter(|(old, new)| old != new) {
        let is_it = format!(r#"e.name == {} && e.?value.orValue("") == {}"#, literal(name), literal(old));
        let path = format!(r#"{webhook}.path + "/env/" + string(i) + "/value""#);
        conditions.push(format!("{webhook}.env.exists(e, {is_it})"));
        operations
            .push(format!("{webhook}.env.transformList(i, e, {is_it},\n  {})", cel::replace(&path, &literal(new))));
    }
    // A further setting with the old port could have the webhook listen there, where failopen is.
    let settings = original.command_line().chain(original.variables().map(|(_, value)| value));
    let count = settings.filter(|text| text.contains(&from.to_string())).count();
    conditions.push(format!(r#"size({webhook}.texts.filter(text, text.contains("{from}"))) == {count}"#));

    // The hostPort goes to failopen with the port. On the host's network, the apiserver fills in the new one.
    let has_host_port = format!("{} && has(p.hostPort)", is_port(PortRef::Number(from)));
    let removal = cel::remove(&port_field(webhook, "hostPort"));
    operations.push(format!("{webhook}.ports.transformList(i, p, {has_host_port},\n  {removal})"));
    operations.extend(change_port(webhook, PortRef::Number(from), PortRef::Number(moved.to)));
    [conditions, operations]
}
