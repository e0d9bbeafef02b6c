//! Which ports failopen gets, and how the webhook is told to leave its own for `--keep-port`.

use std::collections::BTreeSet;

use super::options::{Flag, StoredOptions};
use super::record::PORT_SYSCTL;
use super::refusal::{Problem, Result};
use crate::sidecar::config::values::Listen;
use crate::tools::manifest::{Container, ContainerPort, FARGATE_LABEL, Id, Kind, Pod, Setting, Topology, renumber};

/// The kubelet's port, which the firewalls of managed clusters therefore open to the control plane.
pub(super) const LISTEN: u16 = 10250;
pub(super) const ADMITTED_BY_FIREWALLS: [u16; 2] = [443, LISTEN];
/// Where the webhook goes when failopen takes its port. Only failopen calls it there.
pub(super) const MOVED_WEBHOOK: u16 = 19443;
const ADMIN: u16 = 19090;
/// Those of the kubelet, kube-proxy and the control plane's managers. A pod on the host's network cannot have them, nor can
/// one on Fargate, which shares its network with a kubelet.
const NODE_PORTS: [u16; 8] = [10248, 10249, 10250, 10255, 10256, 10257, 10258, 10259];
/// A setting with one of these in its name is about a port that the webhook calls, or is called through.
const OF_OTHERS: [&str; 8] = ["service", "svc", "advertise", "external", "kubelet", "apiserver", "target", "upstream"];

#[derive(Default)]
pub(super) struct Ports {
    /// Numbers that appear anywhere. We avoid them when we choose a port.
    mentioned: BTreeSet<u16>,
    /// Ports that are certainly in use. They are refused even if the operator chooses one.
    bound: BTreeSet<u16>,
}

/// Hands out the ports of one pod.
#[derive(Default)]
pub(super) struct PodPorts<'h> {
    own: Ports,
    /// What else a new port must avoid: the Services' targets, which no container need declare, and a kubelet's ports.
    reserved: BTreeSet<u16>,
    /// What the pod shares with all others on the host's network, if it is there.
    host: Option<&'h mut Ports>,
}

impl Ports {
    pub fn of_host(topology: &Topology<'_>) -> Self {
        let mut host = Self { bound: NODE_PORTS.into(), ..Self::default() };
        for id in [Kind::Workload, Kind::Job].into_iter().flat_map(|kind| topology.within("", kind)) {
            let pod = topology.workload(id).pod();
            host.bound.extend(pod.containers().flat_map(Container::ports).filter_map(ContainerPort::host_port));
            if pod.is_on_host_network() {
                host.add(pod);
            }
        }
        host
    }

    fn add(&mut self, pod: Pod<'_>) {
        for container in pod.containers() {
            self.mentioned.extend(container.mentioned_ports());
            self.bound.extend(container.bound_ports());
        }
    }
}

impl<'h> PodPorts<'h> {
    /// `served` are the ports that the webhook is called on.
    pub fn of(topology: &Topology<'_>, id: Id, served: impl Iterator<Item = u16>, host: &'h mut Ports) -> Self {
        let (workload, mut own) = (topology.workload(id), Ports { bound: served.collect(), ..Ports::default() });
        own.add(workload.pod());
        let targets = topology.selecting(id, Kind::Service).flat_map(|service| topology.service(service).ports());
        let mut reserved: BTreeSet<_> = targets.filter_map(|port| port.target()?.number()).collect();
        if workload.asks_for_fargate() || topology.pods_of(id).iter().any(|pod| pod.label(FARGATE_LABEL).is_some()) {
            reserved.extend(NODE_PORTS);
        }
        Self { own, reserved, host: workload.pod().is_on_host_network().then_some(host) }
    }

    /// The port that the operator gave; or else the recorded one, unless the pod's own containers have taken that; or
    /// else the first free one from `first` on.
    pub fn take(&mut self, given: Option<(u16, Flag)>, recorded: Option<u16>, first: u16) -> Result<u16> {
        let all = || [&self.own].into_iter().chain(self.host.as_deref());
        let is_bound = |port: &u16| self.reserved.contains(port) || all().any(|it| it.bound.contains(port));
        let is_free = |port: &u16| !is_bound(port) && !all().any(|it| it.mentioned.contains(port));
        let port = match (given, recorded.filter(|port| !self.own.bound.contains(port))) {
            (Some((port, flag)), _) if is_bound(&port) && Some(port) != recorded => {
                Err(Problem::PortInUse(port, Some(flag)))
            }
            (Some((port, _)), _) | (None, Some(port)) => Ok(port),
            (None, None) => (first..=u16::MAX).find(is_free).ok_or(Problem::PortInUse(first, None)),
        }?;
        self.host.iter_mut().for_each(|host| host.bound.extend([port]));
        if self.own.bound.insert(port) { Ok(port) } else { Err(Problem::PortInUse(port, given.map(|it| it.1)).into()) }
    }

    pub fn take_admin(&mut self, options: &StoredOptions, recorded: Option<u16>) -> Result<u16> {
        let reachable = |listen: &Listen| listen.ip.is_none_or(|ip| ip.is_unspecified()) && listen.port != 0;
        let port = |text| Listen::parse(text).ok().filter(reachable).map(|listen| (listen.port, Flag::Set));
        let problem =
            || Problem::Settings(vec!["FAILOPEN_ADMIN_ADDR must be :PORT, for the kubelet to probe it".into()]);
        self.take(
            options.setting("ADMIN_ADDR").map(|text| port(text).ok_or_else(problem)).transpose()?,
            recorded,
            ADMIN,
        )
    }
}

/// A capability does not reach a process that is not root, but this sysctl is allowed at every security level.
/// `None` if the pod cannot have the port at all.
pub(super) fn needs_sysctl(pod: Pod<'_>, port: u16) -> Option<bool> {
    match pod.security().sysctl(PORT_SYSCTL).map(|start| start.parse().unwrap_or(1024)) {
        start if port >= start.unwrap_or(1024) => Some(false),
        None if !pod.is_on_host_network() => Some(true),
        _ => None,
    }
}

/// How to tell the webhook its new port.
pub(super) enum Statement {
    /// The flag or variable that is spelt so.
    Existing(String),
    /// One to add, and what its value has before the port.
    New { name: String, prefix: String },
}

impl Statement {
    /// If the operator names no flag or variable. `None` if the port cannot be kept so.
    pub fn by_default(pod: Pod<'_>, webhook: Container<'_>, port: u16) -> Option<Self> {
        Self::find(webhook, port, "").ok().filter(|_| needs_sysctl(pod, port).is_some())
    }

    /// `argument` is the value of `--keep-port`, which may be empty.
    pub fn find(webhook: Container<'_>, port: u16, argument: &str) -> Result<Self> {
        if !argument.is_empty() {
            return Self::given(webhook, port, argument);
        }
        let states_it = |Setting { name, value, .. }: &Setting<'_>| {
            let (host, number) = value.rsplit_once(':').unwrap_or(("", value));
            ["port", "addr", "listen", "bind"].iter().any(|word| name.contains(word))
                && !OF_OTHERS.iter().any(|word| name.contains(word))
                && matches!(host, "" | "0.0.0.0" | "[::]" | "*")
                && number == port.to_string()
        };
        let mut found: Vec<_> = webhook.settings().into_iter().filter(states_it).map(|it| it.spelling).collect();
        found.dedup();
        match found[..] {
            [only] => Ok(Self::Existing(only.to_owned())),
            [] => Err(Problem::PortUnstated(webhook.name().to_owned(), port).into()),
            _ => Err(Problem::PortStatedOften(found.join(", "), port).into()),
        }
    }

    fn given(webhook: Container<'_>, port: u16, argument: &str) -> Result<Self> {
        let (name, value) = argument.split_once('=').unwrap_or((argument, ""));
        let (container, setting) = (webhook.name().to_owned(), name.to_owned());
        let is_it = |it: &Setting<'_>| it.spelling.trim_start_matches('-') == name.trim_start_matches('-');
        match webhook.settings().into_iter().rfind(is_it) {
            Some(it) if renumber(it.value, port, 0) == it.value => {
                Err(Problem::StatesOtherPort { container, setting, port }.into())
            }
            Some(it) => Ok(Self::Existing(it.spelling.to_owned())),
            None if name.starts_with('-')
                && webhook.command_line().any(|word| matches!(word, "-c" | "-ec" | "-exc")) =>
            {
                Err(Problem::RunsScript { container, setting }.into())
            }
            // `--port`, `--listen=:` and `--listen=:443` all say where the number goes.
            None => {
                Ok(Self::New { name: setting, prefix: value.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned() })
            }
        }
    }
}
