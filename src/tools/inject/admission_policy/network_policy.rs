//! The rules that the plan adds to the chart's NetworkPolicies, as a NetworkPolicy of our own.

use serde_json::{Value, json};

use super::sidecar::LABEL;
use super::workload::Covered;
use crate::tools::inject::network_policy::over;
use crate::tools::inject::plan::Plan;
use crate::tools::manifest::value::set;
use crate::tools::manifest::{PodPort, TrafficRule};

/// A NetworkPolicy shuts out all that it does not admit, and ours may outlive the chart's. So it selects only pods that
/// have the sidecar, and admits the webhook's own port too.
pub(super) fn for_sidecars(plan: &Plan<'_>, workload: &Covered<'_>) -> Option<Value> {
    let added = over(plan, workload.id).into_iter().filter_map(|(id, _)| plan.records.get(&id));
    let mut ingress = Vec::new();
    for rule in added.flat_map(|record| &record.ingress) {
        for ports in workload.record.sidecars.iter().map(|sidecar| [sidecar.listen, sidecar.port]) {
            let mut both = rule.clone();
            set(&mut both, "ports", Value::from_iter(ports.map(|port| json!({"port": port, "protocol": "TCP"}))));
            let is_for_it = ports.into_iter().any(|number| TrafficRule(rule).admits(PodPort { number, name: None }));
            ingress.extend((is_for_it && !ingress.contains(&both)).then_some(both));
        }
    }
    let mut labels = workload.injected.identifying_labels();
    set(&mut labels, LABEL.0, LABEL.1);
    (!ingress.is_empty()).then(|| {
        json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {
                "name": workload.policy_name(),
                "namespace": workload.namespace,
                "labels": {"app.kubernetes.io/name": "failopen"},
            },
            "spec": {"podSelector": {"matchLabels": labels}, "policyTypes": ["Ingress"], "ingress": ingress},
        })
    })
}
