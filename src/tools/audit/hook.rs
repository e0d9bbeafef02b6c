//! One hook, with what answers its calls.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde_json::Value;

use super::report::Row;
use super::sidecar::{PolicyCover, Sample, Sidecar};
use crate::tools::inject;
use crate::tools::manifest::{Hook, Id, Kind, Match, Object, Request, ServicePortId, Target, Topology, Unresolved};
use crate::tools::shell::{kubectl, to_shell};

/// What a cluster shows and a file cannot: that something is absent, and what could not be read.
pub(crate) struct Live {
    /// The namespaces whose Services were all read, each with its EndpointSlices if those were too.
    pub namespaces: BTreeMap<String, Option<Vec<Value>>>,
    /// A line for each thing that could not be read.
    pub unread: Vec<String>,
    /// What makes a command reach the same cluster.
    pub flags: Vec<String>,
}

/// What the checks of all hooks share.
pub(super) struct Context<'m> {
    pub topology: &'m Topology<'m>,
    /// By their target's namespace, kind and name.
    pub autoscalers: HashMap<[&'m str; 3], Object<'m>>,
    /// For each workload that has an admission policy of ours.
    pub policy_covers: HashMap<Id, PolicyCover>,
    pub live: Option<&'m Live>,
    /// In seconds since the epoch.
    pub now: i64,
}

pub(super) struct AuditedHook<'m> {
    pub hook: Hook<'m>,
    pub context: &'m Context<'m>,
    /// That of the hook's Service, which its workloads share whether they name it or not.
    pub namespace: String,
    service_ports: Vec<ServicePortId>,
    pub targets: Vec<&'m Target>,
    pub reach: Reach,
    /// Whether the Service has a ready endpoint, which only a live cluster shows.
    pub is_ready: Option<bool>,
    /// A standalone failopen's Deployment.
    pub standalone: Vec<Id>,
    /// The workloads that run the webhook itself.
    pub workloads: Vec<Id>,
    /// The settings of the failopen that answers.
    pub sidecar: Option<Sidecar>,
    /// A workload that gets its sidecar from an admission policy.
    pub policy_cover: Option<(Id, PolicyCover)>,
}

#[derive(PartialEq, Eq)]
pub(super) enum Reach {
    Covered,
    /// There is a failopen for this webhook, and the calls go past it.
    NotSwitched,
    Direct,
    /// Nothing can answer. The text names the object that is absent.
    Missing(String),
    /// The input does not show what answers. The text says why.
    Unknown(String),
}

impl<'m> Context<'m> {
    /// `namespace` is that of the workload's Service. In a rendered chart, either object may name none.
    pub fn autoscaler_of(&self, workload: Id, namespace: &str) -> Option<Object<'m>> {
        let object = self.topology.object(workload);
        let within = |namespace| self.autoscalers.get(&[namespace, object.kind_name(), object.name()]).copied();
        within(namespace).or_else(|| within(""))
    }

    pub fn kubectl(&self, namespace: &str, arguments: &[&str]) -> String {
        self.on_cluster(kubectl(namespace, arguments))
    }

    /// A command as one line, for the cluster that was read.
    fn on_cluster(&self, mut words: Vec<String>) -> String {
        words.extend(self.live.into_iter().flat_map(|live| live.flags.clone()));
        to_shell(&words)
    }

    fn reach(&self, hook: Hook<'_>, service_ports: &[ServicePortId]) -> Reach {
        let (Self { topology, live, .. }, Some(name)) = (self, hook.service()) else {
            return Reach::Unknown("it is called by URL".to_owned());
        };
        let (service, namespace) = (format!("Service {}", name.without_port()), &name.namespace);
        let Some(&service_port) = service_ports.first() else {
            return match topology.services_named(&name).first() {
                None if live.is_some_and(|live| !live.namespaces.contains_key(namespace)) => {
                    Reach::Unknown(format!("the Services in {namespace} could not be read"))
                }
                None if live.is_none() && !topology.has_any(Kind::Service) => {
                    Reach::Unknown("the input has no Services".to_owned())
                }
                None => Reach::Missing(format!("there is no {service}")),
                Some(&id) if topology.service(id).is_external_name() => {
                    Reach::Unknown(format!("{service} leads out of the cluster"))
                }
                Some(_) => Reach::Missing(format!("{service} has no port {}", name.port())),
            };
        };
        let (targets, failopens) = (topology.targets(service_port), topology.failopens(service_port));
        match topology.unresolved(service_port) {
            Some(problem @ Unresolved::UnknownContainer(..)) => Reach::Unknown(problem.to_string()),
            Some(problem) => Reach::Missing(problem.to_string()),
            None if targets.is_empty() => Reach::Unknown(format!("{service} selects no workload of the input")),
            None if failopens.iter().any(|it| !it.takes_calls) => Reach::NotSwitched,
            None if failopens.len() == targets.len() => Reach::Covered,
            None => Reach::Direct,
        }
    }
}

impl<'m> AuditedHook<'m> {
    pub fn new(context: &'m Context<'m>, hook: Hook<'m>) -> Self {
        let (topology, namespace) =
            (context.topology, hook.service().map(|service| service.namespace).unwrap_or_default());
        let service_ports = topology.called_by(hook);
        // A URL that only looks like a Service's name may lead anywhere.
        let slices = context
            .live
            .and_then(|live| live.namespaces.get(&namespace)?.as_deref())
            .filter(|_| hook.called_service().is_some());
        let service_port = service_ports.first().filter(|it| !topology.service(it.service).is_external_name());
        let is_ready =
            service_port.zip(slices).map(|(it, slices)| topology.service(it.service).is_ready(it.port, slices));
        let selected = service_ports.iter().flat_map(|it| topology.selected_by(it.service));
        let policy_cover = selected.filter_map(|id| Some((id, *context.policy_covers.get(&id)?))).max_by_key(|it| it.1);
        let reach = match (context.reach(hook, &service_ports), policy_cover) {
            // The template lacks the port that the Service targets. Its pods may have it from a policy, or be older.
            (Reach::Missing(why), _) if is_ready == Some(true) => Reach::Unknown(why),
            (Reach::Missing(why), Some((_, PolicyCover::Unseen))) => Reach::Unknown(why),
            (Reach::Covered, Some((_, PolicyCover::NeedsRestart))) => Reach::NotSwitched,
            (reach, _) => reach,
        };
        let targets: Vec<_> = service_ports.iter().flat_map(|&it| topology.targets(it)).collect();
        let failopen =
            targets.first().and_then(|target| topology.container(target)).filter(|_| reach == Reach::Covered);
        let direct = targets.iter().map(|target| target.workload).collect();
        let (standalone, workloads) = match failopen.and_then(|container| topology.upstream_of(container, &namespace)) {
            Some(services) => (direct, services.into_iter().flat_map(|id| topology.selected_by(id)).collect()),
            None => (Vec::new(), direct),
        };
        let sidecar = failopen.and_then(|container| Sidecar::read(topology, container, hook));
        Self {
            hook,
            context,
            namespace,
            service_ports,
            targets,
            reach,
            is_ready,
            standalone,
            workloads,
            sidecar,
            policy_cover,
        }
    }

    pub fn row(&self) -> Row {
        let (Self { hook, context: Context { topology, .. }, .. }, covered) = (self, self.reach == Reach::Covered);
        Row {
            name: hook.name().to_owned(),
            configuration: hook.configuration.name().to_owned(),
            kind: hook.kind(),
            failure_policy: hook.failure_policy(),
            timeout_seconds: hook.timeout_seconds(),
            workloads: self.workloads.iter().map(|&id| topology.object(id).to_string()).collect(),
            covered,
            policy: self.sidecar.as_ref().map(|sidecar| sidecar.choose(&Sample::BLANK).policy.name()),
            conditions: self
                .service_ports
                .first()
                .filter(|_| covered)
                .map(|&it| inject::conditions(topology, it))
                .unwrap_or_default(),
        }
    }

    /// Every workload that a call goes through.
    pub fn all_workloads(&self) -> impl Iterator<Item = Id> {
        self.workloads.iter().chain(&self.standalone).copied()
    }

    /// How many pods the webhook's workloads have in all. `None` if one is a DaemonSet.
    pub fn replicas(&self) -> Option<u64> {
        let count = |&id: &Id| {
            let least =
                self.context.autoscaler_of(id, &self.namespace).map_or(0, |autoscaler| autoscaler.min_replicas());
            self.context
                .topology
                .workload(id)
                .replicas()
                .map(|replicas| if replicas == 0 { 0 } else { replicas.max(least) })
        };
        self.workloads.iter().map(count).sum::<Option<u64>>().filter(|_| !self.workloads.is_empty())
    }

    pub fn matches(&self, request: &Request<'_>) -> Match {
        self.context.topology.matches(self.hook, request)
    }

    /// How long a hung call for this request lasts.
    pub fn wait(&self, sample: &Sample<'_>) -> Duration {
        let timeout = Duration::from_secs(self.hook.timeout_seconds());
        self.sidecar.as_ref().map_or(timeout, |sidecar| sidecar.wait(sample, timeout))
    }

    /// The end of a message: the command that has `inject` cover this hook, in the way that it is covered now.
    pub fn inject_with(&self, flags: &[&str]) -> String {
        let Self { hook, context, .. } = self;
        let mut words: Vec<_> =
            ["failopen", "inject", "--image", "IMAGE"].iter().chain(flags).map(|&word| word.to_owned()).collect();
        if self.policy_cover.is_none() {
            words.extend(
                hook.service()
                    .filter(|_| !hook.is_mutating())
                    .into_iter()
                    .flat_map(|it| ["--service".to_owned(), it.name]),
            );
            return format!("pipe its manifests through: {}", to_shell(&words));
        }
        // The new policy replaces the old one, so it must cover the workload's other Services too.
        let beside =
            self.workloads.iter().flat_map(|&id| context.topology.hooks_of(id)).filter(|hook| hook.is_mutating());
        let services = beside.chain([*hook]).filter_map(|hook| Some(hook.service()?.to_string()));
        words.extend(["--live", "--output", "admission-policy"].map(str::to_owned));
        words.extend(services.collect::<BTreeSet<_>>().into_iter().flat_map(|name| ["--service".to_owned(), name]));
        format!(
            "write its policy again: {} | {}",
            context.on_cluster(words),
            context.kubectl("", &["apply", "-f", "-"])
        )
    }
}
