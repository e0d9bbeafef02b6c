//! The mutating hooks on new pods: which of them match a pod, and which cannot have answered a dry run.

use serde_json::Value;

use crate::tools::calls::CallCounts;
use crate::tools::manifest::{Hook, Kind, Manifests, Match, Matcher, Object, PODS};

pub(crate) struct PodHooks<'m> {
    hooks: Vec<Matcher<'m>>,
    manifests: &'m Manifests,
    /// Whether the configurations could be listed.
    pub(super) is_complete: bool,
}

impl<'m> PodHooks<'m> {
    /// `manifests` has the configurations, their Services and the namespaces.
    pub fn new(manifests: &'m Manifests, is_complete: bool) -> Self {
        let on_new_pods = manifests.hooks().filter(|hook| hook.has_rule_for(PODS, "CREATE", true));
        Self { hooks: on_new_pods.map(Matcher::new).collect(), manifests, is_complete }
    }

    /// The index of each hook that may have been called for a dry run.
    pub(super) fn matching(&self, namespace: &str, sent: &Value, admitted: Option<&Value>) -> Vec<usize> {
        // A label that admission has changed may have had either value when the hook's turn came.
        let label = |key: &str| {
            let before = Object(sent).label(key);
            admitted.is_none_or(|pod| Object(pod).label(key) == before).then_some(before)
        };
        let namespace = Some(self.manifests.namespace(namespace));
        let hooks = self.hooks.iter().enumerate();
        hooks.filter(|(_, it)| it.selects(namespace, label) != Match::No).map(|(index, _)| index).collect()
    }

    /// Whether the Service of any hook selects this pod.
    pub(super) fn are_served_by(&self, namespace: &str, pod: &Value) -> bool {
        let mut services = self.manifests.within(namespace, Kind::Service).into_iter();
        services
            .any(|id| self.manifests.service(id).selector().is_some_and(|it| it.matches(|key| Object(pod).label(key))))
    }

    pub(super) fn name(&self, index: usize) -> Option<&str> {
        self.hooks.get(index).map(|it| it.hook.name())
    }

    /// For each hook, why it may not have answered. An Ignore hook's failure leaves no trace in a dry run.
    ///
    /// `counts` are from before and after the dry runs. Either argument is `None` if it could not be read.
    pub fn problems(&self, slices: Option<&[Value]>, counts: Option<&[CallCounts; 2]>) -> Vec<Option<String>> {
        let problem = |&Matcher { hook, .. }: &Matcher<'_>| {
            let failed =
                counts.filter(|_| hook.ignores()).map_or(0, |[before, after]| after.failed_since(before, hook));
            let failures = (failed > 0).then(|| format!("failed {failed} of its calls while the dry runs were made"));
            let problem = slices.and_then(|slices| no_backend(self.manifests, slices, hook)).or(failures)?;
            Some(format!("the hook {} {problem}", hook.name()))
        };
        self.hooks.iter().map(problem).collect()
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
