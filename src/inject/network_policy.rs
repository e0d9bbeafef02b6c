//! Policies that admit the webhook's port must admit failopen's too.

use serde_json::{Value, json};

use super::options::Result;
use super::plan::Plan;
use crate::manifest::value::set;
use crate::manifest::{Id, Kind, NetworkPolicy, PodPort, Service};

/// Whoever may reach `old` in this workload's pods may now reach `new`.
pub(super) fn extend(plan: &mut Plan<'_>, workload: Id, old: PodPort<'_>, new: PodPort<'_>) -> Result<()> {
    for (id, policy) in over(plan, workload) {
        for existing in NetworkPolicy(&policy).ingress().filter(|rule| rule.admits(old) && !rule.admits(new)) {
            add(plan, id, rule(existing.peers(), new.number))?;
        }
    }
    Ok(())
}

/// Says what we cannot extend. A policy that has the old port's number, and not the new one's, is in the way.
pub(super) fn report_others(plan: &mut Plan<'_>, workload: Id, old: u16, new: u16) {
    let who = plan.manifests.object(workload).to_string();
    plan.note(format!(
        "{who}: firewalls, and policies that are not in the input, must admit port {new} from the apiserver; \
         with --keep-port, failopen takes {old} instead"
    ));
    for id in plan.manifests.beside(workload, Kind::ForeignPolicy) {
        let policy = plan.manifests.object(id);
        let (name, spec) = (policy.to_string(), policy.0.get("spec").or(policy.0.get("specs")).map(Value::to_string));
        let has = |port: u16| {
            spec.iter().flat_map(|text| text.split(|c: char| !c.is_ascii_digit())).any(|it| it == port.to_string())
        };
        if has(old) && !has(new) {
            plan.obstacles.insert(workload, format!("add port {new} to {name}, or give --keep-port"));
        }
        plan.note(format!("warning: inject cannot extend {name}: if it applies to {who}, it must admit port {new}"));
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
        set(&mut spec, "egress", json!([to_webhook, to_dns]));
    }
    Ok((!types.is_empty()).then_some(spec))
}

/// The policies that select a workload's pods.
fn over(plan: &Plan<'_>, workload: Id) -> Vec<(Id, Value)> {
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
    plan.note(format!("{object}: extended for failopen"));
    plan.record(policy).ingress.push(rule.clone());
    plan.push(policy, NetworkPolicy::INGRESS, rule)
}
