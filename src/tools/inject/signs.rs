//! The signs in a manifest that a webhook's cover depends on something that the manifest cannot show.
//!
//! They are read from injected manifests alone, so `inject` and `audit` find the same.

use super::installed::Installed;
use super::options::{Form, Request};
use super::report::Condition;
use super::{certificate, shutdown};
use crate::policy::Policy;
use crate::tools::manifest::{Kind, Manifests, Resource, ServicePortId, Setting, words};

struct Sign {
    id: &'static str,
    /// Gives the words that complete "covered if", where the sign is there.
    find: fn(&Installed<'_>) -> Option<String>,
    advice: &'static str,
}

const CHECK_THE_CERTIFICATE: &str =
    "Once it runs, `failopen status` must say \"serving\". \"Splicing\" means that it lacks the webhook's certificate";
const CHECK_THE_POLICIES: &str = "Once it runs, see that `kubectl get networkpolicies` and your network plugin's own \
                                  policies admit the new port or pods";

const SIGNS: [Sign; 10] = [
    Sign { id: "certificate", find: doubtful_certificate, advice: CHECK_THE_CERTIFICATE },
    Sign { id: "shared-certificate", find: shared_certificate, advice: CHECK_THE_CERTIFICATE },
    Sign { id: "runtime-network-policy", find: creates_network_policies, advice: CHECK_THE_POLICIES },
    Sign { id: "foreign-network-policy", find: foreign_policy_over_standalone, advice: CHECK_THE_POLICIES },
    Sign {
        id: "client-ca",
        find: names_a_client_ca,
        advice: "A proxy cannot present the apiserver's client certificate, so such calls are spliced and not \
                 checked. `failopen status` shows it",
    },
    Sign {
        id: "controller",
        find: has_a_controller,
        advice: "A controller undoes changes to what it owns. --output admission-policy adds the sidecar to its pods \
                 instead",
    },
    Sign { id: "watch-only", find: only_watches, advice: "When you have read its findings, give --policy Inherit" },
    Sign {
        id: "short-grace-period",
        find: cannot_drain,
        advice: "Calls are lost when a pod stops before failopen has drained",
    },
    Sign {
        id: "manual-rollout",
        find: does_not_roll,
        advice: "A workload that is paused, partitioned or OnDelete keeps its old pods, which have no failopen",
    },
    Sign {
        id: "native-sidecar",
        find: needs_a_native_port_by_name,
        advice: "Before 1.33, a Service cannot find a native sidecar's port by name, and the webhook is cut off",
    },
];

/// What the cover of a Service's port depends on.
pub(crate) fn conditions(manifests: &Manifests, service_port: ServicePortId) -> Vec<Condition> {
    find_in(&Installed::all_for(manifests, service_port))
}

pub(super) fn find_in(installed: &[Installed<'_>]) -> Vec<Condition> {
    let mut conditions = Vec::new();
    for Sign { id, find, advice } in SIGNS {
        for found in installed.iter().filter_map(find).map(|condition| Condition { id, condition, advice }) {
            if !conditions.contains(&found) {
                conditions.push(found);
            }
        }
    }
    conditions
}

/// Whether a condition is known to hold, from what a manifest does not show.
pub(super) fn is_settled(condition: &Condition, request: &Request) -> bool {
    let is_policy = request.form == Form::AdmissionPolicy;
    match condition.id {
        "controller" => is_policy,
        "native-sidecar" => is_policy || request.kube_minor.is_some(),
        _ => false,
    }
}

fn doubtful_certificate(installed: &Installed<'_>) -> Option<String> {
    let Installed { webhook, record, sidecar, .. } = installed;
    certificate::doubt(webhook, record.options.as_ref()?, &sidecar.secrets)
}

/// A certificate names its Service, so a port behind another Service may well serve another.
fn shared_certificate(Installed { webhook, record, sidecar, service, .. }: &Installed<'_>) -> Option<String> {
    let mut others = record.sidecars.iter().filter(|it| it.container == sidecar.container && it.port != sidecar.port);
    let other = others.find(|other| other.secrets == sidecar.secrets)?;
    let leading_there = [other.listen, other.port].map(|it| webhook.manifests.service_ports_to(webhook.workload, it));
    let shares_service = leading_there.concat().iter().any(|it| it.service == *service);
    (!shares_service || certificate::has_several(webhook)).then(|| {
        let [low, high] = [sidecar.port.min(other.port), sidecar.port.max(other.port)];
        format!("ports {low} and {high} serve the same certificate, or else give each --tls-secret SERVICE=NAME")
    })
}

fn creates_network_policies(installed: &Installed<'_>) -> Option<String> {
    const POLICIES: [Resource<'_>; 4] = [
        Resource { group: "networking.k8s.io", version: "v1", name: "networkpolicies" },
        Resource { group: "cilium.io", version: "v2", name: "ciliumnetworkpolicies" },
        Resource { group: "projectcalico.org", version: "v3", name: "networkpolicies" },
        Resource { group: "crd.projectcalico.org", version: "v1", name: "networkpolicies" },
    ];
    let Installed { webhook, sidecar, .. } = installed;
    let needed = match sidecar.moved {
        _ if installed.is_standalone() => "admits failopen's pods".to_owned(),
        None => format!("admits port {}", sidecar.listen),
        Some(_) => return None,
    };
    let role = POLICIES.into_iter().find_map(|policy| webhook.manifests.role_that_creates(webhook.workload, policy))?;
    Some(format!("any NetworkPolicy that the webhook makes at run time, as its role {role} allows, {needed}"))
}

fn foreign_policy_over_standalone(installed: &Installed<'_>) -> Option<String> {
    let all = installed.webhook.manifests;
    let policy = *all.beside(installed.service, Kind::ForeignPolicy).first().filter(|_| installed.is_standalone())?;
    Some(format!("{} lets calls pass to failopen's pods, and on to the webhook", all.object(policy)))
}

fn names_a_client_ca(Installed { webhook, failopen, .. }: &Installed<'_>) -> Option<String> {
    let (pod, webhook) = (webhook.pod(), webhook.container);
    let settings = webhook.settings().into_iter().filter(Setting::is_on);
    let mut names_and_values = (settings.map(|setting| [setting.spelling, setting.value]))
        .chain(webhook.referred_variables().map(|name| [name, ""]))
        .chain(webhook.mounts().map(|mount| [mount.name(), mount.path()]))
        .chain(webhook.mounts().filter_map(|mount| Some([mount.name(), pod.volume(mount.name())?.source_name()])));
    let is_of_metrics = |text: &&str| text.to_lowercase().contains("metric");
    let [name, _] = names_and_values.find(|both| {
        !both[0].is_empty() && both.iter().any(|it| is_of_client_ca(it)) && !both.iter().any(is_of_metrics)
    })?;
    let presents_its_own = failopen.failopen_setting("UPSTREAM_CERT").is_some();
    (!presents_its_own)
        .then(|| format!("the webhook accepts calls with no client certificate, though {name} names a client CA"))
}

fn is_of_client_ca(name: &str) -> bool {
    let words = words(name);
    let is_ca = |word: &str| matches!(word, "ca" | "cas" | "cacert" | "cacerts" | "cafile" | "cabundle");
    words.iter().any(|word| word.strip_prefix("client").is_some_and(is_ca))
        || words.windows(2).any(|pair| matches!(pair, [first, next] if first == "client" && is_ca(next)))
}

fn has_a_controller(installed: &Installed<'_>) -> Option<String> {
    let all = installed.webhook.manifests;
    installed.changed().find_map(|id| {
        let object = all.object(id);
        Some(format!("{}, which owns {object}, leaves the change in place", object.controller()?))
    })
}

fn only_watches(installed: &Installed<'_>) -> Option<String> {
    let policy = Policy::parse(installed.failopen.failopen_setting("POLICY")?).ok()?;
    (policy == Policy::Fail).then(|| "you change the policy from Watch, which changes no answer".to_owned())
}

fn cannot_drain(installed: &Installed<'_>) -> Option<String> {
    let pod = installed.webhook.manifests.workload(installed.workload).pod();
    let (grace, needed) = (pod.grace_seconds(), shutdown::least_grace_seconds(installed.webhook.container));
    (!installed.is_standalone() && grace < needed).then(|| {
        format!("you raise terminationGracePeriodSeconds from {grace} to at least {needed}, for failopen to drain")
    })
}

fn does_not_roll(installed: &Installed<'_>) -> Option<String> {
    let all = installed.webhook.manifests;
    (!all.workload(installed.workload).rolls_by_itself())
        .then(|| format!("you replace the pods of {}, which does not do so by itself", all.object(installed.workload)))
}

fn needs_a_native_port_by_name(installed: &Installed<'_>) -> Option<String> {
    let Installed { failopen, sidecar, is_targeted_by_name, .. } = installed;
    (failopen.is_native_sidecar() && (*is_targeted_by_name || sidecar.moved.is_none()))
        .then(|| "the cluster runs Kubernetes 1.33 or later, which --native needs".to_owned())
}
