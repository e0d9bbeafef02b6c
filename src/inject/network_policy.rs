//! NetworkPolicies that admit the webhook's port must admit failopen's too.

use serde_json::{Value, json};

use super::object::{self, at, describe, is_tcp, list, text};
use super::{Plan, Result};

pub(super) fn selects(policy: &Value, workload: &Value) -> bool {
    let (selector, labels) = (at(policy, "/spec/podSelector"), at(workload, "/spec/template/metadata/labels"));
    let holds = |expression: &Value| {
        let label = labels.get(text(expression, "/key"));
        let listed = label.is_some_and(|label| list(expression, "/values").contains(label));
        match text(expression, "/operator") {
            "In" => listed,
            "NotIn" => !listed,
            "Exists" => label.is_some(),
            _ => label.is_none(),
        }
    };
    at(selector, "/matchLabels").as_object().into_iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
        && list(selector, "/matchExpressions").iter().all(holds)
}

/// A port of a pod, which a rule can admit by its number or by its name.
#[derive(Clone, Copy)]
pub(super) struct PodPort<'n> {
    pub number: u16,
    pub name: Option<&'n str>,
}

/// Whoever may reach `old` in this workload's pods may now reach `new`.
pub(super) fn extend(plan: &mut Plan<'_>, workload: &Value, old: PodPort<'_>, new: PodPort<'_>) -> Result<()> {
    for (index, policy) in over(plan, workload) {
        for existing in list(&policy, "/spec/ingress").iter().filter(|rule| admits(rule, old) && !admits(rule, new)) {
            add(plan, index, rule(list(existing, "/from"), new.number))?;
        }
    }
    Ok(())
}

/// A standalone Deployment, and the webhook that it stands in front of.
pub(super) struct Front<'f> {
    pub deployment: &'f Value,
    pub listen: u16,
    pub service: &'f Value,
    pub workload: &'f Value,
    pub port: PodPort<'f>,
}

/// Lets failopen reach the webhook. Returns the spec of a policy for failopen's own pods, if they need one.
pub(super) fn open_for(plan: &mut Plan<'_>, front: &Front<'_>) -> Result<Option<Value>> {
    let (selector, mut ingress) = (at(front.deployment, "/spec/selector"), Vec::new());
    for (index, policy) in over(plan, front.workload) {
        for existing in list(&policy, "/spec/ingress").iter().filter(|rule| admits(rule, front.port)) {
            let peers = list(existing, "/from");
            ingress.push(rule(peers, front.listen));
            if !peers.is_empty() {
                add(plan, index, rule(&[json!({"podSelector": selector})], front.port.number))?;
            }
        }
    }
    let limits_egress = over(plan, front.deployment).iter().any(|(_, policy)| {
        list(policy, "/spec/policyTypes").contains(&json!("Egress")) || !list(policy, "/spec/egress").is_empty()
    });
    let types: Vec<_> =
        [(!ingress.is_empty()).then_some("Ingress"), limits_egress.then_some("Egress")].into_iter().flatten().collect();
    let mut spec = json!({"podSelector": selector, "policyTypes": types, "ingress": ingress});
    if limits_egress {
        let webhook = json!({"podSelector": {"matchLabels": at(front.service, "/spec/selector")}});
        let to_webhook = json!({"to": [webhook], "ports": [{"port": front.port.number, "protocol": "TCP"}]});
        let to_dns = json!({"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]});
        object::set(&mut spec, "egress", json!([to_webhook, to_dns]));
    }
    Ok((!types.is_empty()).then_some(spec))
}

/// The policies that select a workload's pods.
fn over(plan: &Plan<'_>, workload: &Value) -> Vec<(usize, Value)> {
    let policies = plan.beside(workload, &["NetworkPolicy"]).filter(|(_, policy)| selects(policy, workload));
    policies.map(|(index, policy)| (index, policy.clone())).collect()
}

fn admits(rule: &Value, wanted: PodPort<'_>) -> bool {
    let covers = |port: &Value| match (at(port, "/port"), object::port(port, "/port")) {
        (Value::Null, _) => true,
        (_, Some(first)) => (first..=object::port(port, "/endPort").unwrap_or(first)).contains(&wanted.number),
        (named, None) => named.as_str() == wanted.name,
    };
    list(rule, "/ports").is_empty() || list(rule, "/ports").iter().any(|port| is_tcp(port) && covers(port))
}

/// An ingress rule for one port. With no peers it admits anyone.
fn rule(peers: &[Value], port: u16) -> Value {
    let mut rule = json!({"ports": [{"port": port, "protocol": "TCP"}]});
    object::set(&mut rule, "from", (!peers.is_empty()).then_some(peers));
    rule
}

fn add(plan: &mut Plan<'_>, policy: usize, rule: Value) -> Result<()> {
    if list(plan.value(policy), "/spec/ingress").contains(&rule) {
        return Ok(());
    }
    plan.note(format!("{}: extended for failopen", describe(plan.value(policy))));
    let policy = plan.object(policy)?;
    policy.record().ingress.push(rule.clone());
    policy.push("/spec/ingress", rule)
}
