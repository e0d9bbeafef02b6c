//! What the plan relies on in the base and does not change.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::operations::test;
use crate::tools::inject::installed::Installed;
use crate::tools::inject::plan::Plan;
use crate::tools::inject::record::Sidecar;
use crate::tools::inject::route::Route;
use crate::tools::manifest::{Hook, Id, Kind, Manifests, POD, PortRef, SERVICE_PORTS, Webhook};

/// Of each webhook configuration, the hooks whose calls are to reach failopen, each with its index there.
pub(super) type CoveredHooks<'p> = BTreeMap<Id, Vec<(usize, &'p Hook)>>;

/// Tests for one object of the base.
pub(super) fn tests(
    given: &Manifests,
    id: Id,
    plan: &Plan<'_>,
    routes: &[Route],
    hooks: &CoveredHooks<'_>,
) -> Vec<Value> {
    let sidecars = plan.records.get(&id).into_iter().flat_map(|record| &record.sidecars);
    let of_sidecar = |sidecar| [webhook_port(given, id, sidecar), volumes(given, plan, id, sidecar)].concat();
    let mut pointers: Vec<_> = sidecars.flat_map(of_sidecar).chain(service_ports(given, id, routes)).collect();
    for (index, hook) in hooks.get(&id).into_iter().flatten() {
        let policy = hook.ignores.then_some("failurePolicy");
        let fields = ["clientConfig/service", "clientConfig/url"].into_iter().chain(policy);
        pointers.extend(fields.map(|field| format!("/webhooks/{index}/{field}")));
    }
    pointers.iter().map(|pointer| test(pointer, given.object(id).0.pointer(pointer))).collect()
}

/// A rule of `--policy Ignore` opens a path, and so would open a Fail hook that is added on it. These operations fail
/// if the configuration has more hooks than it had.
pub(super) fn no_new_hook(given: &Manifests, id: Id, plan: &Plan<'_>, hooks: &CoveredHooks<'_>) -> Vec<Value> {
    let mut options = plan.records.values().filter_map(|record| record.options.as_ref());
    if !hooks.contains_key(&id) || !options.any(|it| it.has_policy("Ignore")) {
        return Vec::new();
    }
    let (end, marker) = (format!("/webhooks/{}", Webhook::all_in(given.object(id)).count()), json!({"name": "end"}));
    let add = json!({"op": "add", "path": "/webhooks/-", "value": marker});
    vec![add, test(&end, Some(&marker)), json!({"op": "remove", "path": end})]
}

pub(super) fn covered_hooks<'p>(given: &Manifests, plan: &'p Plan<'_>) -> CoveredHooks<'p> {
    let indices = |id| (0..Webhook::all_in(given.object(id)).count()).map(move |index| (id, index));
    let places = given.within("", Kind::WebhookConfiguration).into_iter().flat_map(indices);
    let is_covered =
        |hook: &Hook| hook.service_ports.iter().any(|&it| !Installed::all_for(&plan.manifests, it).is_empty());
    let mut covered = CoveredHooks::new();
    for ((configuration, index), hook) in places.zip(&plan.hooks).filter(|(_, hook)| is_covered(hook)) {
        covered.entry(configuration).or_default().push((index, hook));
    }
    covered
}

/// Pointers to the names of the base's volumes that the sidecar mounts, and of the webhook's mounts of them.
fn volumes(given: &Manifests, plan: &Plan<'_>, workload: Id, sidecar: &Sidecar) -> Vec<String> {
    let (pod, mut pointers) = (given.workload(workload).pod(), Vec::new());
    let failopen = plan.manifests.workload(workload).pod().container(&sidecar.name);
    for name in failopen.into_iter().flat_map(|it| it.mounts()).map(|mount| mount.name()) {
        let volume = pod.volumes().position(|volume| volume.name() == name);
        pointers.extend(volume.map(|index| format!("{POD}/volumes/{index}/name")));
        let mount = pod.container(&sidecar.container).and_then(|it| it.mounts().position(|it| it.name() == name));
        let mount = mount.zip(pod.container_pointer(&sidecar.container));
        pointers.extend(mount.map(|(index, container)| format!("{container}/volumeMounts/{index}/name")));
    }
    pointers
}

/// Pointers to wherever the webhook's container gives the number of its port.
fn webhook_port(given: &Manifests, workload: Id, sidecar: &Sidecar) -> Vec<String> {
    let pod = given.workload(workload).pod();
    let Some((container, start)) = pod.container(&sidecar.container).zip(pod.container_pointer(&sidecar.container))
    else {
        return Vec::new();
    };
    let declared = container.ports().position(|port| port.is(PortRef::Number(sidecar.port)));
    let mut pointers = vec![format!("{start}/name")];
    pointers.extend(declared.map(|index| format!("{start}/ports/{index}/containerPort")));
    let number = sidecar.port.to_string();
    let states = |item: &Value| item.to_string().split(|c: char| !c.is_ascii_digit()).any(|digits| digits == number);
    for field in ["command", "args", "env"] {
        let items = container.0.get(field).and_then(Value::as_array).into_iter().flatten().enumerate();
        pointers.extend(items.filter(|(_, item)| states(item)).map(|(index, _)| format!("{start}/{field}/{index}")));
    }
    pointers
}

/// Pointers to the ports of this Service's routes.
fn service_ports(given: &Manifests, service: Id, routes: &[Route]) -> Vec<String> {
    let served = routes.iter().map(|route| route.service_port).filter(|service_port| service_port.service == service);
    let index = |number| given.service(service).ports().position(|port| port.tcp_number() == Some(number));
    served
        .filter_map(|service_port| index(service_port.port))
        .flat_map(|index| ["port", "targetPort"].map(|field| format!("{SERVICE_PORTS}/{index}/{field}")))
        .collect()
}
