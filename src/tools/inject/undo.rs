//! Takes back what a record says was done.

use serde_json::Value;

use super::record::{ANNOTATION, PORT_SYSCTL, Record, Sidecar, is_injected};
use super::refusal::Result;
use super::{edit, keep_port, mesh, pod_resources, shutdown};
use crate::tools::manifest::value::{at, list_mut, set};
use crate::tools::manifest::{
    ANNOTATIONS, Id, Kind, Manifests, NetworkPolicy, POD, PortRef, SERVICE_PORTS, ServicePort,
};

/// Restores the original, or removes an object that we made. Returns its record, if it had one.
pub(super) fn undo(manifests: &mut Manifests, id: Id) -> Result<Option<Record>> {
    let Some((record, value)) = Record::read(manifests.object(id))?.zip(manifests.value_mut(id)) else {
        return Ok(None);
    };
    if let Some(annotations) = value.pointer_mut(ANNOTATIONS) {
        set(annotations, ANNOTATION, Value::Null);
    }
    undo_workload(value, &record);
    undo_service(value, &record);
    undo_network_policy(value, &record);
    prune(value, &record);
    if record.generated_for.is_some() {
        *value = Value::Null;
    }
    Ok(Some(record))
}

/// An admission policy puts a record on a Service, which can outlast the policy and the chart's port. So where the
/// chart's own pods have the Service's target on another number, that target is not to be restored.
pub(super) fn forget_stale_targets(manifests: &mut Manifests) -> Result<()> {
    for id in manifests.within("", Kind::Service) {
        let Some(mut record) = Record::read(manifests.object(id))?.filter(|it| it.selector.is_none()) else { continue };
        let mut workloads = manifests.selected_by(id);
        workloads.retain(|&workload| !is_injected(manifests.object(workload)));
        let is_stale = |(port, was): &(u16, Value)| {
            let now = manifests.service(id).target_port(*port);
            let mut declared = workloads.iter().filter_map(|&workload| manifests.declared(workload, now?));
            declared.any(|target| u64::from(target.port) != was.as_u64().unwrap_or((*port).into()))
        };
        if record.target_ports.iter().any(is_stale) {
            record.target_ports.retain(|target| !is_stale(target));
            let annotations = manifests.value_mut(id).and_then(|service| service.pointer_mut(ANNOTATIONS));
            annotations.into_iter().for_each(|annotations| set(annotations, ANNOTATION, record.to_text()));
        }
    }
    Ok(())
}

fn undo_workload(workload: &mut Value, record: &Record) {
    for sidecar in record.sidecars.iter().rev() {
        remove_named(workload, "containers", &sidecar.name);
        remove_named(workload, "initContainers", &sidecar.name);
        mesh::undo(workload, &sidecar.mesh_lists, sidecar.listen);
        if let Some(webhook) = edit::container_mut(workload, &sidecar.container) {
            undo_webhook(webhook, sidecar);
        }
    }
    record.volumes.iter().for_each(|volume| remove_named(workload, "volumes", volume));
    record.pull_secrets.iter().for_each(|secret| remove_named(workload, "imagePullSecrets", secret));
    record.raised.iter().rev().for_each(|raised| pod_resources::lower(workload, raised));
    if record.sysctl {
        remove_named(workload, "securityContext/sysctls", PORT_SYSCTL);
    }
}

fn undo_webhook(webhook: &mut Value, sidecar: &Sidecar) {
    if let Some(slot) = sidecar.pre_stop {
        shutdown::release(webhook, slot);
    }
    if let Some((original, given)) = &sidecar.renamed {
        edit::change_port(webhook, PortRef::Name(given), PortRef::Name(original));
    }
    if let Some(moved) = &sidecar.moved {
        keep_port::undo(webhook, moved, sidecar.port);
    }
}

fn undo_service(service: &mut Value, record: &Record) {
    for (number, target) in &record.target_ports {
        for port in list_mut(service, SERVICE_PORTS).filter(|port| ServicePort(port).tcp_number() == Some(*number)) {
            set(port, "targetPort", target.clone());
        }
    }
    if let (Some(selector), Some(spec)) = (&record.selector, service.get_mut("spec")) {
        set(spec, "selector", selector.clone());
    }
}

fn undo_network_policy(policy: &mut Value, record: &Record) {
    let Some(Value::Array(rules)) = policy.pointer_mut(NetworkPolicy::INGRESS) else { return };
    for added in &record.ingress {
        if let Some(index) = rules.iter().rposition(|rule| rule == added) {
            rules.remove(index);
        }
    }
}

fn remove_named(workload: &mut Value, list: &str, name: &str) {
    if let Some(Value::Array(items)) = workload.pointer_mut(&format!("{POD}/{list}")) {
        items.retain(|item| !edit::is_named(item, name));
    }
}

/// Takes away the lists and maps that we made, innermost first, if nothing else has come to live in them.
fn prune(value: &mut Value, record: &Record) {
    let mut pointers: Vec<_> = record.created.iter().chain(&record.nulls).collect();
    pointers.sort_by_key(|pointer| std::cmp::Reverse(pointer.len()));
    for pointer in pointers {
        let Some((parent, key)) = pointer.rsplit_once('/').filter(|_| edit::is_empty(at(value, pointer))) else {
            continue;
        };
        match value.pointer_mut(parent).and_then(Value::as_object_mut) {
            Some(map) if record.nulls.contains(pointer) => drop(map.insert(key.to_owned(), Value::Null)),
            Some(map) => drop(map.shift_remove(key)),
            None => {}
        }
    }
}
