//! `--cluster`, `--mark` and `--events`: the settings, and the narrowest role, with which failopen uses the cluster.

use serde_json::{Value, json};

use super::plan::Plan;
use super::record::{Record, identity};
use super::refusal::Result;
use crate::sidecar::config::{Judging, Settings};
use crate::tools::manifest::{Hook, Id, Kind, ServicePortId};

const GROUP: &str = "rbac.authorization.k8s.io";

/// The value of `SERVICE`. A hook that came through a second Service would be unknown to the server, and might be Fail.
pub(super) fn service(
    plan: &mut Plan<'_>,
    service_ports: &[ServicePortId],
    hooks: &[Hook],
    earlier: Option<&str>,
) -> Result<Option<String>> {
    let mut all: Vec<_> =
        service_ports.iter().chain(hooks.iter().flat_map(|hook| &hook.service_ports)).copied().collect();
    all.sort_by_key(|service_port| (service_port.service, service_port.port));
    all.dedup();
    match all[..] {
        [] => Ok(earlier.map(str::to_owned)),
        [first, ref others @ ..] if others.iter().all(|other| other.service == first.service) => {
            let port = if others.is_empty() { format!(":{}", first.port) } else { String::new() };
            Ok(Some(format!(
                "{}/{}{port}",
                namespace(plan, first.service, hooks)?,
                plan.manifests.object(first.service).name()
            )))
        }
        _ => {
            let effect = "so failopen will not follow its hooks' failurePolicy";
            plan.notes.warn("", format!("several Services lead to one webhook, {effect}"));
            Ok(None)
        }
    }
}

/// The rules for what these settings list and watch.
fn reads(judging: &Judging) -> Vec<Value> {
    let rule = |group: &str, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]});
    let mut rules: Vec<Value> = Vec::new();
    if judging.service.is_some() {
        rules.push(rule(
            "admissionregistration.k8s.io",
            &["mutatingwebhookconfigurations", "validatingwebhookconfigurations"],
        ));
    }
    if judging.judge.may_admit() {
        rules.push(rule("", &["namespaces", "limitranges", "resourcequotas"]));
        rules.extend([rule("scheduling.k8s.io", &["priorityclasses"]), rule("node.k8s.io", &["runtimeclasses"])]);
    }
    rules
}

/// Lets the workload's service account do what these settings need.
pub(super) fn grant(plan: &mut Plan<'_>, workload: Id, hooks: &[Hook], settings: &Settings) -> Result<()> {
    let mut rules = reads(&settings.judging);
    let (sort, rights) = match (rules.is_empty(), settings.has_events) {
        (_, false) => ("read-only role", "list and watch"),
        (true, true) => ("role", "write Events"),
        (false, true) => ("role", "list, watch and write Events"),
    };
    rules.extend(
        settings.has_events.then(|| json!({"apiGroups": [""], "resources": ["events"], "verbs": ["create", "patch"]})),
    );
    let namespace = match &settings.judging.service {
        Some(service) => service.namespace.clone(),
        None => namespace(plan, workload, hooks)?,
    };
    let (object, account) =
        (plan.manifests.object(workload), plan.manifests.workload(workload).pod().service_account().to_owned());
    let (name, who) = (format!("failopen-{namespace}-{}", object.name()), object.to_string());
    let record = Record { generated_for: Some(identity(object)), ..Record::default() };
    let has_role =
        plan.manifests.named("", Kind::ClusterRole, &name).iter().any(|role| plan.records.contains_key(role));
    if rules.is_empty() || has_role {
        return Ok(());
    }
    let (version, metadata) =
        (format!("{GROUP}/v1"), json!({"name": name, "labels": {"app.kubernetes.io/name": "failopen"}}));
    plan.generate(
        json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": rules}),
        record.clone(),
    )?;
    let binding = json!({
        "apiVersion": version,
        "kind": "ClusterRoleBinding",
        "metadata": metadata,
        "roleRef": {"apiGroup": GROUP, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": account}],
    });
    plan.generate(binding, record)?;
    let sharers = if plan.records.get(&workload).is_some_and(|it| it.generated_for.is_some()) {
        ""
    } else {
        ". The webhook shares that account, and so gains the same rights"
    };
    let added = format!("adds the ClusterRole {name}, a {sort} for the service account {account}");
    plan.notes.add(who, added);
    plan.notes.add("", format!("failopen's role lets it {rights} in every namespace{sharers}"));
    Ok(())
}

fn namespace(plan: &Plan<'_>, object: Id, hooks: &[Hook]) -> Result<String> {
    let unknown = || "its role needs to know the namespace: give --service NAMESPACE/NAME".into();
    plan.namespace_of(object, hooks).map(str::to_owned).ok_or_else(unknown)
}
