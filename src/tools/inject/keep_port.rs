//! `--keep-port`: failopen takes the webhook's port, so that firewalls and policies need no change.

use serde_json::{Value, json};

use super::record::Moved;
use super::{edit, ports};
use crate::tools::manifest::value::set;
use crate::tools::manifest::{Container, Pod, PortRef, Setting};

/// What firewalls between a managed control plane and its nodes admit.
pub(super) const USUALLY_ADMITTED: [u16; 2] = [443, 10250];
/// A setting with one of these in its name is about a port that the webhook calls, or is called through.
const OF_OTHERS: [&str; 8] = ["service", "svc", "advertise", "external", "kubelet", "apiserver", "target", "upstream"];

/// How to tell the webhook its new port.
pub(super) enum Statement {
    /// The flag or variable that is spelt so.
    Existing(String),
    /// An argument or a variable to add, with the old port in it.
    New(String),
}

/// How to move the webhook if the operator names no flag or variable. `None` if that would not work.
pub(super) fn unaided(pod: Pod<'_>, webhook: Container<'_>, port: u16) -> Option<Statement> {
    find(webhook, port, "").ok().filter(|_| ports::needs_sysctl(pod, port).is_ok())
}

/// `argument` is empty if the operator gave none.
pub(super) fn find(webhook: Container<'_>, port: u16, argument: &str) -> Result<Statement, String> {
    let settings = webhook.settings();
    if !argument.is_empty() {
        return given(webhook, &settings, port, argument);
    }
    let is_own = |Setting { name, .. }: &&Setting<'_>| {
        ["port", "addr", "listen", "bind"].iter().any(|word| name.contains(word))
            && !OF_OTHERS.iter().any(|word| name.contains(word))
    };
    let stating = settings.iter().filter(is_own).filter(|setting| is_listen_address(setting.value, port));
    let mut found: Vec<_> = stating.map(|setting| setting.spelling).collect();
    found.dedup();
    match found[..] {
        [only] => Ok(Statement::Existing(only.to_owned())),
        [] => Err(format!(
            "no argument or variable of {} states the port {port}: name the one to add, as in --keep-port=--webhook-port",
            webhook.name()
        )),
        _ => Err(format!("{} all state the port {port}: choose one with --keep-port=NAME", found.join(", "))),
    }
}

fn given(webhook: Container<'_>, settings: &[Setting<'_>], port: u16, argument: &str) -> Result<Statement, String> {
    let (name, value) = argument.split_once('=').unwrap_or((argument, ""));
    let is_it = |setting: &&Setting<'_>| setting.spelling.trim_start_matches('-') == name.trim_start_matches('-');
    if let Some(setting) = settings.iter().rfind(is_it) {
        if edit::renumber(setting.value, port, 0) == setting.value {
            return Err(format!("{} has {name}, and it does not state the port {port}", webhook.name()));
        }
        return Ok(Statement::Existing(setting.spelling.to_owned()));
    }
    if name.starts_with('-') && webhook.command_line().any(|word| matches!(word, "-c" | "-ec" | "-exc")) {
        return Err(format!("{} runs a shell script, which would not get {name}: add it there", webhook.name()));
    }
    // `--port`, `--listen=:` and `--listen=:443` all say where the number goes.
    let start = value.trim_end_matches(|c: char| c.is_ascii_digit());
    Ok(Statement::New(format!("{name}={start}{port}")))
}

fn is_listen_address(value: &str, port: u16) -> bool {
    let (host, number) = value.rsplit_once(':').unwrap_or(("", value));
    matches!(host, "" | "0.0.0.0" | "[::]" | "*") && number == port.to_string()
}

pub(super) fn apply(webhook: &mut Value, statement: Statement, from: u16, to: u16) -> Moved {
    let host_port = Container(webhook).tcp_port(PortRef::Number(from)).and_then(|port| port.host_port());
    if let Some(port) = edit::port_mut(webhook, PortRef::Number(from)).filter(|_| host_port.is_some()) {
        set(port, "hostPort", Value::Null);
    }
    edit::change_port(webhook, PortRef::Number(from), PortRef::Number(to));
    match statement {
        Statement::Existing(setting) => {
            edit::restate(webhook, &setting, from, to);
            Moved { to, setting, added: None, host_port }
        }
        Statement::New(argument) => {
            let argument = edit::renumber(&argument, from, to);
            let (name, value) = argument.split_once('=').unwrap_or_default();
            let item = if name.starts_with('-') { json!(argument) } else { json!({"name": name, "value": value}) };
            let slot = edit::fill(webhook, list_of(name), json!([]), |list| {
                list.as_array_mut().into_iter().for_each(|list| list.push(item.clone()));
            });
            Moved { to, setting: name.to_owned(), added: Some(slot), host_port }
        }
    }
}

pub(super) fn undo(webhook: &mut Value, Moved { to, setting, added, host_port }: &Moved, original: u16) {
    edit::change_port(webhook, PortRef::Number(*to), PortRef::Number(original));
    if let Some(port) = edit::port_mut(webhook, PortRef::Number(original)).filter(|_| host_port.is_some()) {
        set(port, "hostPort", *host_port);
    }
    let Some(slot) = added else { return edit::restate(webhook, setting, *to, original) };
    let is_ours = |item: &Value| {
        edit::is_named(item, setting) || item.as_str().is_some_and(|text| text.starts_with(&format!("{setting}=")))
    };
    edit::vacate(webhook, list_of(setting), *slot, |list| {
        list.as_array_mut().into_iter().for_each(|list| list.retain(|item| !is_ours(item)));
    });
}

fn list_of(setting: &str) -> &'static str {
    if setting.starts_with('-') { "args" } else { "env" }
}
