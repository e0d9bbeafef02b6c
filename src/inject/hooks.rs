//! The webhooks that a manifest registers. Their configurations are read, and never edited.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::Plan;
use super::object::{Object, at, list, port, text};
use super::options::ServiceName;
use super::record::Sidecar;
use super::service::{self, Entrance, Target};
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
    pub entrances: Vec<Entrance>,
    pub targets: Vec<Target>,
}

/// Every webhook in the input.
pub(super) fn find(plan: &Plan<'_>) -> Vec<Hook> {
    // Many hooks share a Service, which is followed only once.
    let (mut hooks, mut followed) = (Vec::new(), HashMap::new());
    for Object { value, kind, .. } in &plan.objects {
        let mutating = match kind.as_str() {
            "MutatingWebhookConfiguration" => true,
            "ValidatingWebhookConfiguration" => false,
            _ => continue,
        };
        for webhook in list(value, "/webhooks") {
            let (service, path) = target(at(webhook, "/clientConfig"));
            let behind = service.clone().map(|name| followed.entry(name).or_insert_with_key(|name| follow(plan, name)));
            let (entrances, targets) = behind.cloned().unwrap_or_default();
            hooks.push(Hook {
                name: text(webhook, "/name").to_owned(),
                mutating,
                ignores: text(webhook, "/failurePolicy") == "Ignore",
                service,
                path: format!("/{}", path.trim_matches('/')),
                entrances,
                targets,
            });
        }
    }
    hooks
}

fn follow(plan: &Plan<'_>, name: &ServiceName) -> (Vec<Entrance>, Vec<Target>) {
    let entrance = |service| {
        let port = name.port.filter(|&port| service::target_port(plan.value(service), port).is_some())?;
        Some(Entrance { service, port })
    };
    let entrances: Vec<_> = service::named(plan, name).into_iter().filter_map(entrance).collect();
    let targets = entrances.iter().flat_map(|&entrance| service::targets(plan, entrance).unwrap_or_default()).collect();
    (entrances, targets)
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

/// The paths on which every hook is Ignore. With no hook in the input, those that an `earlier` run found.
pub(super) fn ignore_paths(hooks: &[Hook], earlier: Option<&Sidecar>) -> Vec<String> {
    if let ([], Some(earlier)) = (hooks, earlier) {
        return earlier.ignore_paths.clone();
    }
    let all_ignore =
        |path: &String| !path.contains(['*', '?']) && hooks.iter().all(|hook| hook.path != *path || hook.ignores);
    let paths: BTreeSet<_> = hooks.iter().map(|hook| hook.path.clone()).filter(all_ignore).collect();
    paths.into_iter().collect()
}
