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

/// The policies that select a workload's pods.
pub(super) fn over(plan: &Plan<'_>, workload: &Value) -> Vec<(usize, Value)> {
    let policies = plan.beside(workload, &["NetworkPolicy"]).filter(|(_, policy)| selects(policy, workload));
    policies.map(|(index, policy)| (index, policy.clone())).collect()
}

/// Whether an ingress rule admits a port that has this number, and perhaps this name.
pub(super) fn admits(rule: &Value, number: u16, name: Option<&str>) -> bool {
    let covers = |port: &Value| match (at(port, "/port"), object::port(port, "/port")) {
        (Value::Null, _) => true,
        (_, Some(first)) => (first..=object::port(port, "/endPort").unwrap_or(first)).contains(&number),
        (named, None) => named.as_str() == name,
    };
    list(rule, "/ports").is_empty() || list(rule, "/ports").iter().any(|port| is_tcp(port) && covers(port))
}

/// An ingress rule for one port. With no peers it admits anyone.
pub(super) fn rule(peers: &[Value], port: u16) -> Value {
    let mut rule = json!({"ports": [{"port": port, "protocol": "TCP"}]});
    object::set(&mut rule, "from", (!peers.is_empty()).then_some(peers));
    rule
}

/// Whoever may reach `old` in this workload's pods may now reach `new`. Each is a number and perhaps a name.
pub(super) fn extend(
    plan: &mut Plan<'_>,
    workload: &Value,
    old: (u16, Option<&str>),
    new: (u16, Option<&str>),
) -> Result<()> {
    for (index, policy) in over(plan, workload) {
        for existing in list(&policy, "/spec/ingress")
            .iter()
            .filter(|rule| admits(rule, old.0, old.1) && !admits(rule, new.0, new.1))
        {
            add(plan, index, rule(list(existing, "/from"), new.0))?;
        }
    }
    Ok(())
}

pub(super) fn add(plan: &mut Plan<'_>, policy: usize, rule: Value) -> Result<()> {
    if list(plan.value(policy), "/spec/ingress").contains(&rule) {
        return Ok(());
    }
    plan.note(format!("{}: extended for failopen", describe(plan.value(policy))));
    let policy = plan.object(policy)?;
    policy.record().ingress.push(rule.clone());
    policy.push("/spec/ingress", rule)
}
