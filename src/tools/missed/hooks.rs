//! The hooks that cannot have answered a dry run. An Ignore hook's failure leaves no trace in the apiserver's answer.

use std::collections::BTreeMap;

use serde_json::Value;

use super::compare::Comparison;
use super::parts::Part;
use crate::tools::manifest::{Hook, Manifests, Match, Object, PODS, Request};

/// The apiserver's count of the failed calls that it has ignored, for each mutating hook.
pub(crate) struct FailedCalls {
    /// When the process started, which tells one apiserver of a cluster from another.
    started: Option<String>,
    counts: BTreeMap<String, u64>,
}

impl FailedCalls {
    /// From the text of `/metrics`.
    pub fn read(metrics: &str) -> Self {
        let count = |line: &str| {
            let rest = line.strip_prefix(r#"apiserver_admission_webhook_fail_open_count{name=""#)?;
            let (name, count) = rest.split_once(r#"",type="admit"} "#)?;
            // Past a million, it has an exponent.
            Some((name.to_owned(), count.parse::<f64>().ok()? as u64))
        };
        Self {
            started: metrics.lines().find_map(|line| line.strip_prefix("process_start_time_seconds ")).map(Into::into),
            counts: metrics.lines().filter_map(count).collect(),
        }
    }

    /// The calls that have failed since `earlier`, by the name of their hook. Two apiservers cannot be compared.
    pub fn since(self, earlier: &Self) -> BTreeMap<String, u64> {
        let since = |(name, count): (String, u64)| {
            let more = count.saturating_sub(earlier.counts.get(&name).copied().unwrap_or(0));
            (more > 0 && self.started == earlier.started).then_some((name, more))
        };
        self.counts.into_iter().filter_map(since).collect()
    }
}

pub(crate) struct FailingHooks<'m> {
    /// Each with what is wrong with it.
    hooks: Vec<(Hook<'m>, String)>,
    manifests: &'m Manifests,
}

impl<'m> FailingHooks<'m> {
    /// `manifests` has the configurations, their Services and the namespaces. `slices` is `None` if it is not known.
    pub fn find(manifests: &'m Manifests, slices: Option<&[Value]>, failed: &BTreeMap<String, u64>) -> Self {
        let problem = |hook: Hook<'m>| {
            let failures = failed.get(hook.name()).filter(|_| hook.ignores());
            let problem = slices.and_then(|slices| no_backend(manifests, slices, hook));
            let problem =
                problem.or(failures.map(|count| format!("failed {count} of its calls while the dry runs were made")))?;
            Some((hook, format!("the hook {} {problem}", hook.name())))
        };
        let on_new_pods = manifests.hooks().filter(|hook| hook.has_rule_for(PODS, "CREATE", true));
        Self { hooks: on_new_pods.filter_map(problem).collect(), manifests }
    }

    /// What is wrong with each hook that the dry run may have matched.
    pub(super) fn problems(&self, Comparison { group, added, .. }: &Comparison) -> Vec<String> {
        if self.hooks.is_empty() {
            return Vec::new();
        }
        let pod = group.pod(1);
        // An earlier webhook's label may be what selects the pod.
        let label = |key: &str| (!added.0.contains(&Part::Label(key.to_owned()))).then(|| Object(&pod).label(key));
        let request = Request { resource: PODS, operation: "CREATE", namespace: Some(&group.namespace), label: &label };
        let matching = self.hooks.iter().filter(|(hook, _)| self.manifests.matches(*hook, &request) != Match::No);
        matching.map(|(_, problem)| problem.clone()).collect()
    }
}

fn no_backend(manifests: &Manifests, slices: &[Value], hook: Hook<'_>) -> Option<String> {
    let called = hook.called_service()?;
    let who = format!("the Service {}/{}", called.namespace, called.name);
    let Some(service) = manifests.services_named(&called).first().map(|&id| manifests.service(id)) else {
        return Some(format!("calls {who}, which does not exist"));
    };
    let is_down = !service.is_external_name() && !service.is_ready(called.port(), slices);
    is_down.then(|| format!("has no ready endpoint behind {who}"))
}
