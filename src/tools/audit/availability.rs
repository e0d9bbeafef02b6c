//! Hooks that refuse requests while nothing answers them, and that have too little to answer them.

use serde_json::json;

use super::hook::{AuditedHook, Reach};
use super::report::Conclusion;
use crate::tools::manifest::value::at;
use crate::tools::manifest::{Hook, Id};

pub(super) fn no_backend(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { hook, .. } = audited;
    let is_scaled_to_zero = audited.replicas() == Some(0) && audited.standalone.is_empty();
    let (cause, cure) = match (&audited.reach, audited.workloads.first()) {
        _ if hook.ignores() => return None,
        (Reach::Missing(what), _) => (what.clone(), restore_or_remove(audited)),
        (_, Some(&workload)) if is_scaled_to_zero => {
            ("its workload is scaled to zero".to_owned(), scale(audited, workload))
        }
        _ if audited.is_ready == Some(false) => {
            ("its Service has no ready endpoint".to_owned(), "See why its pods are not ready.".to_owned())
        }
        (Reach::Unknown(why), _) if hook.service().is_some() && audited.is_ready.is_none() => {
            return Some(Conclusion::Unknown(why.clone()));
        }
        _ => return None,
    };
    Some(Conclusion::Found(if hook.is_conversion() {
        format!(
            "It has a conversion webhook, and {cause}, so reading or writing its objects in another version fails, which \
             can also stall the deletion of namespaces. {cure}"
        )
    } else {
        format!("It is Fail, and {cause}, so every request that it matches is refused. {cure}")
    }))
}

fn restore_or_remove(AuditedHook { hook, context, .. }: &AuditedHook<'_>) -> String {
    let configuration = hook.configuration;
    let (kind, name) = (configuration.kind_name().to_lowercase(), configuration.name());
    let removal = if hook.is_conversion() {
        // Deleting the definition would delete its objects.
        ", serve only the version in which the objects are stored.".to_owned()
    } else if Hook::all_in(configuration).all(|other| other.service() == hook.service()) {
        format!(": {}", context.kubectl("", &["delete", &kind, name]))
    } else {
        format!(", take the hook out of {configuration}, which has others.")
    };
    format!("Restore that, or if the webhook has been uninstalled{removal}")
}

pub(super) fn single_replica(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    let AuditedHook { hook, context, .. } = audited;
    let only = audited.workloads.iter().find(|&&id| context.topology.workload(id).replicas() == Some(1));
    let &only = only.filter(|_| !hook.ignores() && audited.replicas() == Some(1))?;
    if hook.matches_only_custom_resources() {
        return Some(Conclusion::Note("one replica, for hooks that guard only custom resources".to_owned()));
    }
    let (who, cure) = (context.topology.object(only), scale(audited, only));
    Some(Conclusion::Found(format!(
        "It is Fail, and {who} has one replica, so each restart or lost node refuses requests. {cure}"
    )))
}

/// How to get two replicas, in a way that nothing undoes.
fn scale(audited @ AuditedHook { context, .. }: &AuditedHook<'_>, id: Id) -> String {
    let workload = context.topology.object(id);
    // An autoscaler leaves a workload at zero alone.
    let autoscaler =
        context.autoscaler_of(id, &audited.namespace).filter(|_| context.topology.workload(id).replicas() != Some(0));
    match (autoscaler.unwrap_or(workload).controller(), autoscaler) {
        (Some(controller), _) => format!("Have {controller}, which owns {}, keep two.", autoscaler.unwrap_or(workload)),
        (None, Some(autoscaler)) => {
            let most = at(autoscaler.0, "/spec/maxReplicas").as_u64().unwrap_or(0).max(2);
            let patch = json!({"spec": {"minReplicas": 2, "maxReplicas": most}}).to_string();
            let command = context.kubectl(&audited.namespace, &["patch", &autoscaler.reference(), "-p", &patch]);
            format!("Set its autoscaler's minReplicas to 2, or: {command}")
        }
        (None, None) => {
            let command = context.kubectl("", &["scale", "-n", &audited.namespace, &workload.reference()]);
            format!("Set replicas to 2, or: {command} --replicas=2")
        }
    }
}
