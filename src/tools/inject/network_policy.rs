//! Policies that admit the webhook's port must admit failopen's too.

use serde_json::{Value, json};

use super::options::Form;
use super::plan::Plan;
use super::refusal::Result;
use crate::tools::manifest::value::set;
use crate::tools::manifest::{Id, Kind, Manifests, NetworkPolicy, Object, PodPort, Service};

/// Where apiservers usually listen. A policy applies to the endpoint behind the Service `kubernetes`, whose address
/// and port no manifest shows.
const APISERVER_PORTS: [u16; 2] = [443, 6443];

/// Whoever may reach `old` in this workload's pods may now reach `new`.
pub(super) fn extend(plan: &mut Plan<'_>, workload: Id, old: PodPort<'_>, new: PodPort<'_>) -> Result<()> {
    for (id, policy) in over(plan, workload) {
        for existing in NetworkPolicy(&policy).ingress().filter(|rule| rule.admits(old) && !rule.admits(new)) {
            add(plan, id, rule(existing.peers(), new.number))?;
        }
    }
    Ok(())
}

/// Says what we cannot extend. `may_keep_port` is whether `--keep-port` would work.
pub(super) fn report_others(plan: &mut Plan<'_>, workload: Id, (old, new): (u16, u16), may_keep_port: bool) {
    let who = plan.manifests.object(workload).to_string();
    let offer = if may_keep_port { "; --keep-port avoids that" } else { "" };
    let others = "firewalls, and policies that are not in the input,";
    plan.notes.add(who, format!("{others} must admit port {new} from the apiserver{offer}"));
    if let Some(policy) = foreign_obstacle(&plan.manifests, workload, old, new) {
        plan.obstacles.insert(workload, format!("add port {new} to {policy}"));
    }
    for id in plan.manifests.beside(workload, Kind::ForeignPolicy) {
        let advice = format!("inject cannot extend this; if it applies to the webhook, it must admit port {new}");
        plan.notes.warn(plan.manifests.object(id), advice);
    }
}

/// A policy that we cannot extend, which has the old port's number and not the new one's.
pub(super) fn foreign_obstacle(all: &Manifests, workload: Id, old: u16, new: u16) -> Option<Object<'_>> {
    all.beside(workload, Kind::ForeignPolicy).into_iter().map(|id| all.object(id)).find(|policy| {
        let spec = policy.0.get("spec").or(policy.0.get("specs")).map(Value::to_string).unwrap_or_default();
        let has = |port: u16| spec.split(|c: char| !c.is_ascii_digit()).any(|it| it == port.to_string());
        has(old) && !has(new)
    })
}

/// A sidecar shares the webhook's egress, which is not ours to widen.
pub(super) fn warn_of_closed_apiserver(plan: &mut Plan<'_>, workload: Id) {
    let policies = over(plan, workload);
    let mut rules = policies.iter().flat_map(|(_, policy)| NetworkPolicy(policy).egress());
    if !rules.any(|rule| APISERVER_PORTS.iter().any(|&number| rule.admits(PodPort { number, name: None }))) {
        for (id, _) in policies.iter().filter(|(_, policy)| NetworkPolicy(policy).limits_egress()) {
            let advice = "it seems to allow no egress to the apiserver, which failopen needs to read the cluster";
            plan.notes.warn(plan.manifests.object(*id), advice);
        }
    }
}

/// A standalone Deployment, and the webhook that it stands in front of.
pub(super) struct StandalonePods<'f> {
    pub deployment: Id,
    pub labels: &'f Value,
    pub listen: u16,
    pub service: Service<'f>,
    pub workload: Id,
    pub port: PodPort<'f>,
    pub reads_cluster: bool,
}

/// Lets failopen reach the webhook. Returns the spec of a policy for failopen's own pods, if they need one.
pub(super) fn open_for(plan: &mut Plan<'_>, pods: &StandalonePods<'_>) -> Result<Option<Value>> {
    let (selector, mut ingress) = (json!({"matchLabels": pods.labels}), Vec::new());
    for (id, policy) in over(plan, pods.workload) {
        for existing in NetworkPolicy(&policy).ingress().filter(|rule| rule.admits(pods.port)) {
            ingress.push(rule(existing.peers(), pods.listen));
            if !existing.peers().is_empty() {
                add(plan, id, rule(&[json!({"podSelector": selector})], pods.port.number))?;
            }
        }
    }
    let limits_egress = over(plan, pods.deployment).iter().any(|(_, policy)| NetworkPolicy(policy).limits_egress());
    let types: Vec<_> =
        [(!ingress.is_empty()).then_some("Ingress"), limits_egress.then_some("Egress")].into_iter().flatten().collect();
    let mut spec = json!({"podSelector": selector, "policyTypes": types, "ingress": ingress});
    if limits_egress {
        let webhook = json!({"podSelector": {"matchLabels": pods.service.labels()}});
        let to_webhook = json!({"to": [webhook], "ports": [{"port": pods.port.number, "protocol": "TCP"}]});
        let to_dns = json!({"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]});
        let ports = APISERVER_PORTS.map(|port| json!({"port": port, "protocol": "TCP"}));
        let to_apiserver = pods.reads_cluster.then(|| json!({"ports": ports}));
        set(&mut spec, "egress", Vec::from_iter([to_webhook, to_dns].into_iter().chain(to_apiserver)));
        if pods.reads_cluster {
            plan.notes.add(
                plan.manifests.object(pods.deployment),
                "its NetworkPolicy allows egress to ports 443 and 6443, for the apiserver. If `kubectl get \
                 endpointslices kubernetes -n default` shows another port, allow that too",
            );
        }
    }
    Ok((!types.is_empty()).then_some(spec))
}

/// The policies that select a workload's pods.
pub(super) fn over(plan: &Plan<'_>, workload: Id) -> Vec<(Id, Value)> {
    let all = &plan.manifests;
    let policies = all.beside(workload, Kind::NetworkPolicy).into_iter().map(|id| (id, all.object(id).0));
    let selecting = policies.filter(|(_, policy)| all.selects(&NetworkPolicy(policy).selector(), workload));
    selecting.map(|(id, policy)| (id, policy.clone())).collect()
}

/// An ingress rule for one port. With no peers it admits anyone.
fn rule(peers: &[Value], port: u16) -> Value {
    let mut rule = json!({"ports": [{"port": port, "protocol": "TCP"}]});
    set(&mut rule, "from", (!peers.is_empty()).then_some(peers));
    rule
}

fn add(plan: &mut Plan<'_>, policy: Id, rule: Value) -> Result<()> {
    let object = plan.manifests.object(policy);
    if NetworkPolicy(object.0).ingress().any(|existing| *existing.0 == rule) {
        return Ok(());
    }
    let is_apart = plan.request.form == Form::AdmissionPolicy;
    plan.notes
        .add(object, if is_apart { "gets a second one beside it, for failopen" } else { "extended for failopen" });
    plan.record(policy).ingress.push(rule.clone());
    plan.push(policy, NetworkPolicy::INGRESS, rule)
}
