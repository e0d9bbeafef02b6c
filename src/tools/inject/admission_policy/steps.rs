//! The commands that put the policies into effect, and those that undo them.

use serde_json::Value;

use super::policy::Policy;
use super::workload::Covered;
use crate::tools::manifest::Object;
use crate::tools::shell::kubectl;

/// Commands that a shell joins with pipes, each as its words.
pub(crate) type Pipeline = Vec<Vec<String>>;

#[derive(Default)]
pub(crate) struct Steps {
    /// To run once the output has been applied.
    pub activate: Vec<Pipeline>,
    pub undo: Vec<Pipeline>,
}

/// `others` are the roles and NetworkPolicies, which pods need for as long as they have the sidecar.
/// `has_new_names` is whether a Service is to target a name that the running pods may lack.
pub(super) fn new(policies: &[Policy], workloads: &[Covered<'_>], others: &[Value], has_new_names: bool) -> Steps {
    let on_services = || policies.iter().filter_map(|policy| Some((policy, policy.service()?)));
    let on_pods = policies.iter().filter(|policy| policy.service().is_none());
    let each_workload = |verb: &[&str], rest: &[&str]| -> Vec<Pipeline> {
        let rolling = workloads.iter().filter(|workload| workload.injected.rolls_by_itself());
        rolling.map(|it| vec![kubectl(it.namespace, &[verb, &[&it.object().reference()], rest].concat())]).collect()
    };
    let restart = [each_workload(&["rollout", "restart"], &[]), each_workload(&["rollout", "status"], &[])].concat();

    let mut activate = vec![pause()];
    if has_new_names {
        activate.extend(restart.clone());
    }
    // Even a write that changes nothing passes through the Service's policy.
    let write =
        |(policy, name): (&Policy, &str)| vec![kubectl(&policy.namespace, &["patch", "service", name, "-p", "{}"])];
    activate.extend(on_services().map(write));
    // The apiserver stays on its connections, so only pods that start after that write get its calls through failopen.
    activate.extend(restart.clone());
    activate.extend(each_workload(&["exec"], &["-c", "failopen", "--", "failopen", "status"]));

    let mut undo = delete(on_services().map(|(policy, _)| policy));
    undo.extend(on_services().map(|(policy, name)| {
        let get = kubectl(&policy.namespace, &["get", "service", name, "-o", "yaml"]);
        vec![get, ["failopen", "uninject"].map(str::to_owned).into(), kubectl("", &["replace", "-f", "-"])]
    }));
    undo.extend(delete(on_pods).into_iter().chain(restart));
    undo.extend(others.iter().map(Object).map(|it| vec![kubectl(it.namespace(), &["delete", &it.reference()])]));
    Steps { activate, undo }
}

fn delete<'p>(policies: impl Iterator<Item = &'p Policy>) -> Vec<Pipeline> {
    let names: Vec<_> = policies.map(|policy| policy.name.as_str()).collect();
    let verb = ["delete", "mutatingadmissionpolicybinding,mutatingadmissionpolicy"];
    if names.is_empty() { Vec::new() } else { vec![vec![kubectl("", &[&verb, &names[..]].concat())], pause()] }
}

/// An apiserver takes up changes to policies once a second, and says nothing when it has.
fn pause() -> Pipeline {
    vec![["sleep", "5"].map(str::to_owned).into()]
}
