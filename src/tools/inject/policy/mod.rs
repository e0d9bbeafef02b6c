//! Writes a plan as MutatingAdmissionPolicies, which add the sidecar to pods as they are created.
//!
//! The chart changes under a policy, and an upgrade may end the cover but never the webhook. So a policy finds
//! everything by name, and leaves a pod alone unless it meets every requirement of the plan.

mod cel;
mod network;
mod read_back;
mod translate;

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::manifests::write_new;
use super::options::{Flag, Options, StoredOptions};
use super::plan::{Edit, ObjectPlan, Plan, namespace_of};
use super::record::{Record, Sidecar};
use super::refusal::{Cure, Problem, Refusal, Result};
use super::report::Report;
use crate::tools::manifest::{Container, Id, Kind, Object, Topology, Workload};
use crate::tools::shell::{kubectl, program, to_shell};
pub(crate) use cel::api_version;
use cel::{BETA, Policy, STABLE, Scope};
use network::ServicePolicies;
pub(super) use read_back::read_options;
use translate::Translation;

/// What the apiserver needs before [`STABLE`].
pub(crate) const FEATURE_FLAGS: &str =
    "--feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true";

/// All that is written, in the order in which it is safe to apply: each comes after what it relies on.
#[derive(Default)]
struct Output<'p> {
    /// Roles and NetworkPolicies, which pods need for as long as they have the sidecar.
    objects: Vec<Value>,
    on_network_policies: Vec<Policy>,
    on_ports: Vec<Policy>,
    on_pods: Vec<Policy>,
    on_services: Vec<Policy>,
    /// Each with its namespace: the workloads, and the Services that must be written to for their policies to act.
    workloads: Vec<(String, Object<'p>)>,
    retargeted: Vec<(String, Object<'p>)>,
    /// A Service is to target a name that the running pods may lack.
    has_new_names: bool,
}

/// What is wrong with the flags alone.
pub(super) fn check_options(options: &Options) -> Result<()> {
    match options.kube_minor {
        Some(minor @ ..BETA) => Err(Problem::PolicyTooEarly(minor).into()),
        _ if options.standalone => Err(Problem::PolicyAndStandalone.into()),
        _ => check_stored(&options.stored),
    }
}

fn check_stored(options: &StoredOptions) -> Result<()> {
    let unsafe_setting = ["CLIENT_CA", "UPSTREAM"].into_iter().find(|name| options.setting(name).is_some());
    let problem = options
        .has_policy("Ignore")
        .then_some(Problem::PolicyAndIgnore)
        .or(unsafe_setting.map(Problem::PolicyAndSetting));
    problem.map_or(Ok(()), |problem| Err(problem.into()))
}

/// Returns the stream and the names of its policies, and puts the commands that go with it in the report.
pub(super) fn write(
    topology: &Topology<'_>,
    options: &Options,
    plan: &mut Plan,
) -> Result<(String, HashSet<String>), Vec<Refusal>> {
    let (by_object, mut output, mut refusals) = (plan.by_object(), Output::default(), Vec::new());
    for &id in by_object.keys() {
        let services =
            topology.selecting(id, Kind::Service).chain((topology.kind(id) == Some(Kind::Service)).then_some(id));
        let services: Vec<_> = services.collect();
        let hooks = topology.hooks_on(&Vec::from_iter(services.iter().flat_map(|&it| topology.ports_of(it))));
        let namespace = namespace_of(topology.object(id), &hooks, options).ok_or(Problem::NoNamespace("policy").into());
        let written = match topology.kind(id) {
            Some(Kind::Workload | Kind::Service) => {
                namespace.and_then(|it| output.add(topology, options, (id, it), &by_object))
            }
            // A NetworkPolicy's new rules go into one of our own. No policy can see a hook, and so `--policy Ignore`,
            // whose rules would have to follow the hooks, is refused.
            _ => Ok(()),
        };
        refusals.extend(written.err().map(|refusal| refusal.of(topology.object(id), services)));
    }
    if !refusals.is_empty() {
        return Err(refusals);
    }
    let version = api_version(options.kube_minor);
    let policies =
        [&output.on_network_policies, &output.on_ports, &output.on_pods, &output.on_services].into_iter().flatten();
    let names = policies.clone().map(|policy| policy.name.clone()).collect();
    let stream = write_new(output.objects.iter().cloned().chain(policies.flat_map(|policy| policy.objects(version))));
    output.report(options, &mut plan.report);
    Ok((stream, names))
}

impl<'p> Output<'p> {
    fn add(
        &mut self,
        topology: &'p Topology<'p>,
        options: &Options,
        (id, namespace): (Id, String),
        all: &BTreeMap<Id, ObjectPlan<'_>>,
    ) -> Result<()> {
        let (object, Some(plan)) = (topology.object(id), all.get(&id)) else { return Ok(()) };
        let translation = Translation::of(object, plan)?;
        if topology.kind(id) == Some(Kind::Service) {
            let service = ServicePolicies::new(topology, id, &namespace, &translation)?;
            self.has_new_names |= service.targets_our_name();
            self.retargeted.extend((!translation.values.retargeted.is_empty()).then(|| (namespace.clone(), object)));
            self.on_ports.extend(service.pod_policies());
            self.on_services.extend(service.service_policy());
            return Ok(());
        }
        translation
            .values
            .record
            .iter()
            .try_for_each(|record| check_record(record, options, &translation.values.containers))?;
        let labels = Workload(object.0).identifying_labels();
        if labels.as_object().is_none_or(|labels| labels.is_empty()) {
            return Err(Problem::PolicyWithoutLabels.into());
        }
        let edits = topology.selecting(id, Kind::NetworkPolicy).filter_map(|it| all.get(&it)).flat_map(|it| &it.edits);
        let rules = edits.filter_map(|edit| if let Edit::AddIngressRule(rule) = edit { Some(rule) } else { None });
        let own = network::own_policy(object, &namespace, rules, &translation.values.new_ports);
        self.on_network_policies.extend(network::extend_later_policies(
            object,
            &namespace,
            &translation.values.new_ports,
        ));
        self.objects.extend(translation.values.created.iter().copied().cloned().chain(own.clone()));
        self.on_pods.push(translation.into_policy(&namespace, own.is_some()));
        self.workloads.push((namespace, object));
        Ok(())
    }

    /// What the cluster must have, the commands that put the policies into effect, and those that undo them.
    fn report(&self, options: &Options, report: &mut Report) {
        let beta = format!("the apiserver needs {FEATURE_FLAGS}");
        let needs = match options.kube_minor {
            Some(minor @ ..STABLE) => format!("on Kubernetes 1.{minor}, {beta}"),
            Some(_) => format!("these policies need Kubernetes 1.{STABLE} or later, and no feature gate"),
            None => format!(
                "these policies need Kubernetes 1.{STABLE} or later. For 1.{BETA} and 1.35, give --kube-version; there {beta}"
            ),
        };
        report.notes.add("", needs);
        if self.has_new_names {
            let why = "a Service is to target a port name that only these policies give to its pods. Remove them only \
                       by the commands below, which first give the Service its number back";
            report.notes.warn("", why);
        }
        if self.on_pods.is_empty() {
            return;
        }
        let run = |namespace: &str, words: &[&str]| to_shell(&kubectl(namespace, words));
        let rolling = || self.workloads.iter().filter(|(_, workload)| Workload(workload.0).rolls_by_itself());
        for (_, workload) in rolling().filter(|(_, workload)| Workload(workload.0).rolls_with_downtime()) {
            report
                .notes
                .warn(workload, "a restart stops all of its pods at once, which means downtime for the webhook");
        }
        let each_workload = |verb: &[&str], rest: &[&str]| -> Vec<_> {
            rolling().map(|(namespace, it)| run(namespace, &[verb, &[&it.reference()], rest].concat())).collect()
        };
        let restart =
            [each_workload(&["rollout", "restart"], &[]), each_workload(&["rollout", "status"], &[])].concat();
        // An apiserver takes up changes to policies once a second, and says nothing when it has.
        let pause = || "sleep 5".to_owned();
        report.activate.push(pause());
        report.activate.extend(restart.iter().filter(|_| self.has_new_names).cloned());
        // Even a write that changes nothing passes through the Service's policy.
        report.activate.extend(
            self.retargeted.iter().map(|(namespace, it)| run(namespace, &["patch", "service", it.name(), "-p", "{}"])),
        );
        // The apiserver stays on its connections, so only pods that start after that write get its calls through failopen.
        report.activate.extend(
            restart.iter().cloned().chain(each_workload(&["exec"], &["-c", "failopen", "--", "failopen", "status"])),
        );

        let delete = |policies: &[&Vec<Policy>]| {
            let names: Vec<_> = policies.iter().flat_map(|it| it.iter()).map(|policy| &*policy.name).collect();
            let verb = ["delete", "mutatingadmissionpolicybinding,mutatingadmissionpolicy"];
            (!names.is_empty()).then(|| run("", &[&verb, &names[..]].concat()))
        };
        report.undo.extend(delete(&[&self.on_services]).into_iter().flat_map(|it| [it, pause()]));
        for Policy { namespace, scope, .. } in &self.on_services {
            let Scope::Service(name) = scope else { continue };
            let get = run(namespace, &["get", "service", name, "-o", "yaml"]);
            report.undo.push(format!("{get} | {} uninject | kubectl replace -f -", program()));
        }
        report.undo.extend(delete(&[&self.on_ports, &self.on_pods]).into_iter().chain([pause()]).chain(restart));
        report.undo.extend(delete(&[&self.on_network_policies]));
        report.undo.extend(self.objects.iter().map(Object).map(|it| run(it.namespace(), &["delete", &it.reference()])));
    }
}

/// Refuses a workload's options if they would stop being safe once the chart has changed.
fn check_record(record: &Record, options: &Options, added: &[Container<'_>]) -> Result<()> {
    record.options.iter().try_for_each(check_stored)?;
    let is_pinned = |sidecar: &&Sidecar| {
        added.iter().any(|it| it.name() == sidecar.name && it.failopen_setting("TLS_CERT").is_some())
    };
    let Some(secret) = record.sidecars.iter().filter(is_pinned).find_map(|it| it.secrets.tls_secret.as_ref()) else {
        return Ok(());
    };
    let typed = options.tls_secrets.iter().find(|given| given.secret == *secret).into_iter();
    let cure = typed.flat_map(|given| {
        let scope = given.service.as_ref().map(|service| format!("{service}=")).unwrap_or_default();
        [Cure::Remove(Flag::TlsSecret, Some(given.typed.clone())), Cure::add(Flag::TlsSecret, scope + &secret.name)]
    });
    Err(Problem::PolicyAndNamedKeys { secret: secret.name.clone(), cure: cure.collect() }.into())
}
