//! The webhooks that a manifest registers. Their configurations are read, and never edited.

use serde_json::Value;

use super::object::{at, kind, list, port, text};
use super::options::ServiceName;
use super::route::Target;
use crate::config::values::Origin;

#[derive(Clone)]
pub(super) struct Hook {
    pub name: String,
    pub mutating: bool,
    pub ignores: bool,
    /// `None` for a URL outside the cluster.
    pub service: Option<ServiceName>,
    /// As the apiserver sends it, with no slash at the end.
    pub path: String,
    /// The Services and ports that the apiserver dials for it, and what listens behind them before any change.
    pub entrances: Vec<(usize, u16)>,
    pub targets: Vec<Target>,
}

pub(super) fn of(object: &Value) -> Vec<Hook> {
    let mutating = match kind(object) {
        "MutatingWebhookConfiguration" => true,
        "ValidatingWebhookConfiguration" => false,
        _ => return Vec::new(),
    };
    let hook = |webhook: &Value| {
        let (service, path) = target(at(webhook, "/clientConfig"));
        let name = text(webhook, "/name").to_owned();
        Hook {
            name,
            mutating,
            ignores: text(webhook, "/failurePolicy") == "Ignore",
            service,
            path: format!("/{}", path.trim_matches('/')),
            entrances: Vec::new(),
            targets: Vec::new(),
        }
    };
    list(object, "/webhooks").iter().map(hook).collect()
}

fn target(config: &Value) -> (Option<ServiceName>, &str) {
    let named = |namespace: &str, name: &str, port| ServiceName {
        namespace: namespace.to_owned(),
        name: name.to_owned(),
        port: Some(port),
    };
    if let Some(service) = config.get("service").filter(|service| service.is_object()) {
        let number = port(service, "/port").unwrap_or(443);
        return (Some(named(text(service, "/namespace"), text(service, "/name"), number)), text(service, "/path"));
    }
    // A URL can name a Service too, and so share its port.
    let url = text(config, "/url");
    let (origin, path) = Origin::split(url);
    let service = Origin::parse(origin).ok().and_then(|origin| match origin.host.split('.').collect::<Vec<_>>()[..] {
        [name, namespace, "svc", ..] => Some(named(namespace, name, origin.port)),
        _ => None,
    });
    (service, path)
}

/// The paths on which every hook is Ignore.
pub(super) fn ignore_paths(hooks: &[Hook]) -> Vec<String> {
    let all_ignore =
        |path: &String| !path.contains(['*', '?']) && hooks.iter().all(|hook| hook.path != *path || hook.ignores);
    let paths: std::collections::BTreeSet<_> = hooks.iter().map(|hook| hook.path.clone()).filter(all_ignore).collect();
    paths.into_iter().collect()
}
