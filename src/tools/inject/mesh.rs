//! The lists of inbound ports that a service mesh leaves alone. The apiserver is no member of any mesh.

use serde_json::Value;

use crate::tools::manifest::{TEMPLATE_ANNOTATIONS, Workload};

pub(super) const LISTS: [&str; 6] = [
    "traffic.sidecar.istio.io/excludeInboundPorts",
    "config.linkerd.io/skip-inbound-ports",
    "config.linkerd.io/opaque-ports",
    "traffic.kuma.io/exclude-inbound-ports",
    "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
    "openservicemesh.io/inbound-port-exclusion-list",
];

/// Adds `new` to each list that has `old`, and returns their names.
pub(super) fn extend(workload: &mut Value, old: u16, new: u16) -> Vec<String> {
    let lacks = |key: &&str| Workload(workload).pod_annotation(key).is_some_and(|it| has(it, old) && !has(it, new));
    let keys: Vec<_> = LISTS.into_iter().filter(lacks).map(str::to_owned).collect();
    change(workload, &keys, |list| format!("{list},{new}"));
    keys
}

pub(super) fn undo(workload: &mut Value, keys: &[String], port: u16) {
    change(workload, keys, |list| {
        list.split(',').filter(|item| *item != port.to_string()).collect::<Vec<_>>().join(",")
    });
}

fn change(workload: &mut Value, keys: &[String], new: impl Fn(&str) -> String) {
    for key in keys {
        if let Some(Value::String(list)) = workload.pointer_mut(TEMPLATE_ANNOTATIONS).and_then(|all| all.get_mut(key)) {
            *list = new(list);
        }
    }
}

fn has(list: &str, port: u16) -> bool {
    list.split(',').any(|item| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let [first, last] = [first, last].map(|number| number.trim().parse::<u16>().ok());
        first.zip(last).is_some_and(|(first, last)| (first..=last).contains(&port))
    })
}
