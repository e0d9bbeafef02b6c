//! Who may reach failopen, and what it may reach: rules for NetworkPolicies, and its role in the cluster.

use serde_json::{Value, json};

use super::options::Form;
use super::plan::{Edit, Planner, Requirement};
use super::record::{Record, identity};
use super::refusal::{Problem, Result};
use crate::sidecar::config::Settings;

use crate::tools::manifest::value::set;
use crate::tools::manifest::{Hook, Id, Kind, NetworkPolicy, Object, PodPort, ServicePortId, Topology, has_number};

const RBAC: &str = "rbac.authorization.k8s.io";
/// Where apiservers usually listen. A policy applies to the endpoint behind the Service `kubernetes`, whose address
/// and port no manifest shows.
pub(super) const APISERVER_PORTS: [u16; 2] = [443, 6443];

/// The NetworkPolicies that select a workload's pods.
pub(super) fn policies_over<'t>(
    topology: &'t Topology<'t>,
    workload: Id,
) -> impl Iterator<Item = (Id, NetworkPolicy<'t>)> {
    topology.selecting(workload, Kind::NetworkPolicy).map(|id| (id, NetworkPolicy(topology.object(id).0)))
}

/// Whoever may reach `old` in this workload's pods may now reach `new`.
pub(super) fn extend(planner: &mut Planner<'_>, workload: Id, old: PodPort<'_>, new: PodPort<'_>) -> Result<()> {
    for (id, policy) in policies_over(planner.topology, workload) {
        planner.require(id, [Requirement::NoNewRuleFor(old.number)]);
        for existing in policy.ingress().filter(|rule| rule.admits(old) && !rule.admits(new)) {
            let is_apart = planner.options.form == Form::AdmissionPolicy;
            let effect = if is_apart { "gets a second one beside it, for failopen" } else { "extended for failopen" };
            planner.note(Object(policy.0), effect);
            add_rule(planner, id, ingress_rule(existing.peers(), &[new.number]))?;
        }
    }
    Ok(())
}

/// With no peers it admits anyone.
pub(super) fn ingress_rule(peers: &[Value], ports: &[u16]) -> Value {
    let mut rule = json!({"ports": tcp_ports(ports)});
    set(&mut rule, "from", (!peers.is_empty()).then_some(peers));
    rule
}

pub(super) fn tcp_ports(ports: &[u16]) -> Value {
    ports.iter().map(|port| json!({"port": port, "protocol": "TCP"})).collect()
}

pub(super) fn add_rule(planner: &mut Planner<'_>, policy: Id, rule: Value) -> Result<()> {
    let own = NetworkPolicy(planner.topology.object(policy).0).ingress().map(|it| it.0);
    if own.chain(planner.records.get(&policy).into_iter().flat_map(|it| &it.ingress)).any(|it| *it == rule) {
        return Ok(());
    }
    planner.will_fill(policy, NetworkPolicy::INGRESS, &json!([]))?;
    planner.record(policy).ingress.push(rule.clone());
    planner.edit(policy, Edit::AddIngressRule(rule));
    Ok(())
}

/// A policy that we cannot extend, which has the old port's number and not the new one's.
pub(super) fn foreign_obstacle<'t>(topology: &'t Topology<'t>, workload: Id, old: u16, new: u16) -> Option<Object<'t>> {
    topology.beside(workload, Kind::ForeignPolicy).into_iter().map(|id| topology.object(id)).find(|policy| {
        let spec = policy.0.get("spec").or(policy.0.get("specs")).map(Value::to_string).unwrap_or_default();
        has_number(&spec, old) && !has_number(&spec, new)
    })
}

/// A sidecar shares the webhook's egress, which is not ours to widen.
pub(super) fn warn_of_closed_apiserver(planner: &mut Planner<'_>, workload: Id) {
    let topology = planner.topology;
    let mut rules = policies_over(topology, workload).flat_map(|(_, policy)| policy.egress());
    if !rules.any(|rule| APISERVER_PORTS.iter().any(|&number| rule.admits(PodPort { number, name: None }))) {
        for (_, policy) in policies_over(topology, workload).filter(|(_, policy)| policy.limits_egress()) {
            planner.warn(
                Object(policy.0),
                "it seems to allow no egress to the apiserver, which failopen needs to read the cluster",
            );
        }
    }
}

/// The value of `SERVICE`. A hook that came through a second Service would be unknown to the server, and might be Fail.
pub(super) fn service_setting(
    planner: &mut Planner<'_>,
    service_ports: &[ServicePortId],
    hooks: &[Hook<'_>],
    earlier: Option<&str>,
) -> Result<Option<String>> {
    match service_ports {
        [] => Ok(earlier.map(str::to_owned)),
        [first, others @ ..] if others.iter().all(|other| other.service == first.service) => {
            let namespace = planner.namespace_of(first.service, hooks).ok_or(Problem::NoNamespace("role"))?;
            let port = if others.is_empty() { format!(":{}", first.port) } else { String::new() };
            Ok(Some(format!("{namespace}/{}{port}", planner.topology.object(first.service).name())))
        }
        _ => {
            planner
                .warn("", "several Services lead to one webhook, so failopen will not follow its hooks' failurePolicy");
            Ok(None)
        }
    }
}

/// The workload whose service account gets failopen's role.
pub(super) struct Grantee<'g> {
    /// The object of the input that the role is made for: the workload, or the Service of a standalone one.
    pub owner: Id,
    pub workload: Object<'g>,
    pub account: &'g str,
    pub hooks: &'g [Hook<'g>],
    pub earlier: Option<&'g Record>,
}

/// Makes the narrowest role for these settings, and returns its name.
pub(super) fn grant(planner: &mut Planner<'_>, grantee: &Grantee<'_>, settings: &Settings) -> Result<String> {
    let Grantee { owner, workload, account, hooks, .. } = *grantee;
    let called = settings.judging.service.as_ref().map(|service| service.namespace.clone());
    let namespace = called.or_else(|| planner.namespace_of(owner, hooks)).ok_or(Problem::NoNamespace("role"))?;
    let (name, mut rules) = (role_name(planner, grantee, &namespace), Vec::new());
    let mut read = |group: &str, resources: &[&str]| {
        rules.push(json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]}));
    };
    if settings.judging.service.is_some() {
        read("admissionregistration.k8s.io", &["mutatingwebhookconfigurations", "validatingwebhookconfigurations"]);
    }
    if settings.judging.judge.may_admit() {
        read("", &["namespaces", "limitranges", "resourcequotas"]);
        read("scheduling.k8s.io", &["priorityclasses"]);
        read("node.k8s.io", &["runtimeclasses"]);
    }
    let (role, rights) = match (rules.is_empty(), settings.has_events) {
        (true, false) => return Ok(name),
        (false, false) => ("read-only role", "list and watch"),
        (true, true) => ("role", "write Events"),
        (false, true) => ("role", "list, watch and write Events"),
    };
    rules.extend(
        settings.has_events.then(|| json!({"apiGroups": [""], "resources": ["events"], "verbs": ["create", "patch"]})),
    );
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": account}],
    });
    for (kind, fields) in [("ClusterRole", json!({"rules": rules})), ("ClusterRoleBinding", binding)] {
        let record = Record { generated_for: Some(identity(workload)), ..Record::default() };
        planner.create(owner, [&format!("{RBAC}/v1"), kind, "", &name], fields, record)?;
    }
    let is_shared = planner.topology.kind(owner) == Some(Kind::Workload);
    let sharers = if is_shared { ". The webhook shares that account, and so gains the same rights" } else { "" };
    planner.note(workload, format!("adds the ClusterRole {name}, a {role} for the service account {account}"));
    planner.note("", format!("failopen's role lets it {rights} in every namespace{sharers}"));
    Ok(name)
}

/// A role keeps the name that it has. Records before version 4 imply a name that two workloads could share, and then
/// only the one that the role was made for keeps it.
fn role_name(planner: &Planner<'_>, Grantee { workload, earlier, .. }: &Grantee<'_>, namespace: &str) -> String {
    let is_its_own = |name: &String| {
        let role = format!("ClusterRoleBinding {name}");
        let made_for = planner.earlier.generated.get(&role).and_then(|id| planner.earlier.records.get(id));
        !planner.created.contains(&role) && made_for.is_none_or(|record| record.is_generated_for(*workload))
    };
    let recorded = earlier.and_then(|record| record.role_of(*workload, namespace));
    recorded.filter(is_its_own).unwrap_or_else(|| workload.derived_name(namespace))
}
