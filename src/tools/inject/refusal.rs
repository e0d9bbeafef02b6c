//! Why something cannot be done, and which change to the command would cure that.

use std::ffi::OsString;
use std::fmt;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches};
use indexmap::IndexSet;

use super::options::{Flag, Options};
use crate::sidecar::config::ServiceName;
use crate::tools::manifest::{Id, Unresolved};
use crate::tools::shell::{program, to_shell};

pub(super) type Result<T, E = Refusal> = std::result::Result<T, E>;

pub(super) const NO_WORKLOAD: &str = "selects no Deployment, StatefulSet or DaemonSet of the input; \
                                      one whose pods label themselves at run time needs --workload NAME";
const AS_POLICY: &str = "--output admission-policy";

#[derive(Clone)]
pub(super) struct Refusal {
    /// The object that it is about. Empty if the problem says so itself.
    subject: String,
    pub problem: Box<Problem>,
    /// The Services that cannot be covered. Empty if the whole run is at fault.
    pub services: Vec<Id>,
}

/// What `--strict` refuses: a mutating webhook is skipped, or there is nothing to cover.
pub(super) struct Gap {
    pub reasons: Vec<String>,
    pub cure: Vec<Cure>,
    /// There were webhooks to cover, and none could be.
    pub is_fatal: bool,
}

/// A change to the command.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cure {
    Add(Flag, Option<String>),
    /// With no value, this is every use of the flag. If it was not typed, it came from an earlier run.
    Remove(Flag, Option<String>),
}

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Problem {
    // The input.
    #[error("{0}")]
    Unusable(String),
    #[error(transparent)]
    Unresolved(#[from] Unresolved),
    #[error("{0} is in the input already")]
    AlreadyThere(String),
    #[error("its {0} needs to know the namespace: give --service NAMESPACE/NAME")]
    NoNamespace(&'static str),
    #[error(
        "a Deployment of ours stands in front of the Service {0}, which is not in the input: give the whole manifest"
    )]
    StandaloneWithoutService(String),
    #[error("its Service may depend on failopen, and is not in the input")]
    SidecarWithoutService,
    #[error("--no-standalone: the input has no workload behind {0} to put a sidecar in")]
    NowhereForSidecar(String),
    #[error("the container {0} is gone: run uninject first")]
    ContainerGone(String),

    // Which webhooks to cover.
    #[error("--service {name}: {input} has no such Service{others}")]
    NoSuchService { name: ServiceName, input: &'static str, others: String },
    #[error("--workload {0}: the input has no such Deployment, StatefulSet or DaemonSet")]
    NoSuchWorkload(String),
    #[error("{service} has no TCP port {}", given.port())]
    NoSuchPort { service: String, given: ServiceName, likely: Option<u16> },
    #[error("cannot tell which port of {service} is the webhook's: give --service {}:PORT", given.name)]
    AmbiguousPort { service: String, given: ServiceName, likely: Option<u16> },
    #[error("{service} {NO_WORKLOAD}")]
    NoWorkload { service: String, likely: Option<String> },
    #[error("it has no failopen yet, and --covered-only leaves it out")]
    NotCoveredYet,
    #[error(
        "its manifests have failopen, which a policy cannot replace: upgrade it with --service {0} and no --output"
    )]
    CoveredByManifests(ServiceName),
    #[error("its sidecar comes from an admission policy: upgrade it with --service {0} {AS_POLICY}")]
    CoveredByPolicy(ServiceName),

    // Where failopen is to run.
    #[error("it already has a container named {0}, which inject did not add")]
    ForeignContainer(String),
    #[error("{why}, so it needs --standalone")]
    NeedsStandalone { why: &'static str, unwanted: Vec<Flag> },
    #[error("--native needs Kubernetes 1.33 or later, and this is 1.{0}")]
    NativeTooEarly(u32),
    #[error("--native and --keep-port are for a sidecar, and not for --standalone")]
    OnlyForSidecar(Vec<Flag>),
    #[error("its pods have the sidecar: run uninject first")]
    HasSidecar,
    #[error("--standalone would take its other ports away from the webhook, unless they get a Service of their own")]
    HasOtherPorts,
    #[error("it has no selector")]
    NoSelector,

    // Ports. A flag in one of these is the one that chose the port.
    #[error("port {0} is in use")]
    PortInUse(u16, Option<Flag>),
    #[error("only root could listen on port {0} in this pod, so failopen needs a higher one")]
    PortOfRoot(u16, Option<Flag>),
    #[error("each of its webhook ports needs a sidecar, so --port and ADMIN_ADDR cannot be set")]
    OnePortForMany(Option<Flag>),
    #[error("two containers have a port named {0}: rename one")]
    SharedPortName(String),
    #[error("its workloads' sidecars share neither a port name nor a number: give --port")]
    NoCommonPort,
    #[error(
        "no argument or variable of {0} states the port {1}: name the one to add, as in --keep-port=--webhook-port"
    )]
    PortUnstated(String, u16),
    #[error("{0} all state the port {1}: choose one with --keep-port=NAME")]
    PortStatedOften(String, u16),
    #[error("{container} has {setting}, and it does not state the port {port}")]
    StatesOtherPort { container: String, setting: String, port: u16 },
    #[error("{container} runs a shell script, which would not get {setting}: add it there")]
    RunsScript { container: String, setting: String },

    // Settings.
    #[error("{}", .0.join("; "))]
    Settings(Vec<String>),
    #[error("{what} needs --cluster")]
    NeedsCluster { what: &'static str, is_unwanted: bool },
    #[error("--mark needs the cluster, to mark only while a hook is Ignore")]
    MarkWithoutCluster,
    #[error("failopen's request for {0} is above its limit: give both --requests and --limits")]
    RequestAboveLimit(String),

    // The certificate.
    #[error("{why}. {advice}")]
    NoCertificate { why: &'static str, advice: String, likely: Option<Cure> },
    #[error("the Secret {name} {why}")]
    WrongSecret { name: String, why: String, cure: Vec<Cure> },
    #[error("--{} gives two Secrets for one port, and failopen can mount only one", .0.name())]
    TwoSecrets(Flag, String),
    #[error("--{} is for the Service {}, which is not in the input", .0.name(), .1)]
    SecretForAbsentService(Flag, ServiceName),
    #[error("--{} is for the Service {}, which no mutating webhook calls", .0.name(), .1)]
    SecretForUncalledService(Flag, ServiceName),

    // What a policy cannot do safely, since it goes on acting after the chart that it was written for has changed.
    #[error("{AS_POLICY} needs Kubernetes 1.34 or later, and this is 1.{0}")]
    PolicyTooEarly(u32),
    #[error("{AS_POLICY} adds a sidecar to pods, and cannot keep a Service pointed at a Deployment from --standalone")]
    PolicyAndStandalone,
    #[error("{AS_POLICY} cannot raise a pod's own resources, which the apiserver fills in first")]
    PolicyAndPodResources,
    #[error("its pods have no label for {AS_POLICY} to find them by")]
    PolicyWithoutLabels,
    #[error("first add port {1} to {0}, since a pod may restart at any time once a policy is there")]
    PolicyBeforePortIsOpen(String, u16),
    #[error(
        "under {AS_POLICY}, the rule of --policy Ignore would go on opening a hook that an upgrade has turned to Fail. \
         With --cluster, failopen follows each hook's failurePolicy as it is"
    )]
    PolicyAndIgnore,
    #[error("under {AS_POLICY}, --set {0} could keep failopen from stepping aside after an upgrade")]
    PolicyAndSetting(&'static str),
    #[error("under {AS_POLICY}, --keep-port cannot add {0}: a later version that lacks it would not start")]
    PolicyAndNewSetting(String),
    #[error(
        "under {AS_POLICY}, failopen would go on serving the named keys of the Secret {secret} after an upgrade has \
         replaced it. With the whole Secret, it follows the webhook"
    )]
    PolicyAndNamedKeys { secret: String, cure: Vec<Cure> },
    #[error(
        "its workloads have different names for the webhook's port, so pods with the sidecar and without it would \
         share neither a name nor a number"
    )]
    PolicyAndSeveralNames,
    #[error("the options of {0} cannot be read, and would be lost. Undo that policy, and give its flags again")]
    UnreadablePolicy(String),
}

impl Problem {
    /// Empty if no flag is known to help.
    pub fn cure(&self) -> Vec<Cure> {
        let (add, remove) = (|flag| Cure::Add(flag, None), |flag: &Flag| Cure::Remove(*flag, None));
        match self {
            Self::NoSuchPort { given, likely: port @ Some(_), .. }
            | Self::AmbiguousPort { given, likely: port @ Some(_), .. } => vec![
                Cure::Remove(Flag::Service, Some(given.to_string())),
                Cure::add(Flag::Service, ServiceName { port: *port, ..given.clone() }),
            ],
            Self::NoWorkload { likely: Some(name), .. } => vec![Cure::add(Flag::Workload, name)],
            Self::CoveredByManifests(service) => {
                vec![Cure::add(Flag::Output, "yaml"), add(Flag::CoveredOnly), Cure::add(Flag::Service, service)]
            }
            Self::CoveredByPolicy(service) => {
                vec![
                    Cure::add(Flag::Output, "admission-policy"),
                    add(Flag::CoveredOnly),
                    Cure::add(Flag::Service, service),
                ]
            }
            Self::SecretForUncalledService(_, service) => vec![Cure::add(Flag::Service, service)],
            Self::NeedsStandalone { unwanted, .. } => {
                unwanted.iter().map(remove).chain([add(Flag::Standalone)]).collect()
            }
            Self::OnlyForSidecar(flags) => flags.iter().map(remove).collect(),
            Self::NativeTooEarly(_) => vec![remove(&Flag::Native)],
            Self::HasOtherPorts | Self::PolicyAndStandalone => vec![remove(&Flag::Standalone)],
            Self::PortInUse(_, flag) | Self::PortOfRoot(_, flag) | Self::OnePortForMany(flag) => {
                flag.iter().map(remove).collect()
            }
            Self::PortUnstated(..)
            | Self::PortStatedOften(..)
            | Self::StatesOtherPort { .. }
            | Self::RunsScript { .. }
            | Self::PolicyAndNewSetting(_) => vec![remove(&Flag::KeepPort)],
            Self::NeedsCluster { is_unwanted: true, .. } => vec![Cure::add(Flag::Set, "CHECKS=")],
            Self::NeedsCluster { .. } => vec![add(Flag::Cluster)],
            Self::MarkWithoutCluster => vec![remove(&Flag::Mark)],
            Self::PolicyAndIgnore => vec![remove(&Flag::Policy), add(Flag::Cluster)],
            Self::NoCertificate { likely, .. } => likely.iter().cloned().collect(),
            Self::WrongSecret { cure, .. } | Self::PolicyAndNamedKeys { cure, .. } => cure.clone(),
            Self::TwoSecrets(flag, typed) => vec![Cure::Remove(*flag, Some(typed.clone()))],
            _ => Vec::new(),
        }
    }

    pub fn about(self, subject: impl ToString) -> Refusal {
        Refusal { subject: subject.to_string(), problem: self.into(), services: Vec::new() }
    }
}

impl Cure {
    pub fn add(flag: Flag, value: impl ToString) -> Self {
        Self::Add(flag, Some(value.to_string()))
    }
}

impl Refusal {
    /// Names the object that it is about, and the Services that cannot be covered for it.
    pub fn of(self, subject: impl ToString, services: impl IntoIterator<Item = Id>) -> Self {
        let subject = if matches!(*self.problem, Problem::Unresolved(_)) { String::new() } else { subject.to_string() };
        Self { subject, services: services.into_iter().collect(), ..self }
    }
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        problem.about("")
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}{}", self.subject, if self.subject.is_empty() { "" } else { ": " }, self.problem)
    }
}

// The command that gets past a refusal, found by trying it.
//
// One cure may only lead to the next refusal. Following them all means that the operator is refused once, and that a
// command is printed only if it has worked on this very input.

/// Each round plans everything again, and a chart has far fewer webhooks than this.
const MAX_ROUNDS: usize = 100;

/// A flag's name less the dashes, and its value. The file has no name.
type Word = (String, Option<String>);

/// The command as it was typed, in a form that can be amended, parsed again, and printed for a shell.
#[derive(Clone)]
pub(crate) struct CommandLine {
    definition: Command,
    words: Vec<Word>,
}

impl CommandLine {
    /// `definition` has all arguments of `inject`, and `typed` starts with that word.
    pub fn read(definition: Command, typed: impl IntoIterator<Item = OsString>) -> Option<Self> {
        let matches = definition.clone().try_get_matches_from(typed).ok()?;
        let mut words: Vec<_> = definition.get_arguments().flat_map(|it| uses(it, &matches)).collect();
        words.sort_by_key(|(index, (name, _))| (!name.is_empty(), *index));
        Some(Self { definition, words: words.into_iter().map(|(_, word)| word).collect() })
    }

    /// Returns the reasons of the refusals that came after the `first`, and the command if one would write its output.
    /// `attempt` gives what stands in the way of that, and `None` for flags that are unusable together.
    pub(super) fn search(
        &self,
        first: &Gap,
        attempt: impl Fn(Options) -> Option<Option<Gap>>,
    ) -> (Vec<String>, Option<String>) {
        let (mut command, mut cure) = (self.clone(), first.cure.clone());
        let (mut tried, mut reasons) = (vec![self.words.clone()], IndexSet::<_>::from_iter(first.reasons.clone()));
        let known = reasons.len();
        while tried.len() <= MAX_ROUNDS {
            let amended = command.with(&cure);
            let Some(result) = amended.parse().filter(|_| !tried.contains(&amended.words)).and_then(&attempt) else {
                break;
            };
            tried.push(amended.words.clone());
            command = amended;
            let Some(gap) = result else {
                return (reasons.into_iter().skip(known).collect(), Some(command.to_shell()));
            };
            reasons.extend(gap.reasons);
            cure = gap.cure;
        }
        let added = to_shell(&command.arguments(command.words.iter().filter(|word| !self.words.contains(word))));
        reasons.extend((!added.is_empty()).then(|| format!("once that is settled, also give {added}")));
        (reasons.into_iter().skip(known).collect(), None)
    }

    pub(super) fn with(&self, cure: &[Cure]) -> Self {
        let mut words = self.words.clone();
        for change in IndexSet::<_>::from_iter(cure) {
            let added = match change {
                Cure::Add(flag, value) => {
                    let is_repeatable =
                        self.argument(flag.name()).is_some_and(|it| matches!(it.get_action(), ArgAction::Append));
                    let word = (flag.name().to_owned(), value.clone());
                    let opposite = format!("no-{}", flag.name());
                    words.retain(|it| is_repeatable || *it == word || (it.0 != word.0 && it.0 != opposite));
                    Some(word)
                }
                Cure::Remove(flag, value) => {
                    let count = words.len();
                    words.retain(|(name, own)| name != flag.name() || (value.is_some() && own != value));
                    (words.len() == count && value.is_none()).then(|| (format!("no-{}", flag.name()), None))
                }
            };
            words.extend(added.filter(|word| !words.contains(word)));
        }
        Self { words, ..self.clone() }
    }

    pub(super) fn to_shell(&self) -> String {
        format!("{} inject {}", program(), to_shell(&self.arguments(&self.words)))
    }

    fn parse(&self) -> Option<Options> {
        let words = ["inject".to_owned()].into_iter().chain(self.arguments(&self.words));
        Options::from_arg_matches(&self.definition.clone().try_get_matches_from(words).ok()?).ok()
    }

    fn argument(&self, name: &str) -> Option<&Arg> {
        self.definition.get_arguments().find(|it| it.get_long() == Some(name))
    }

    fn arguments<'w>(&self, words: impl IntoIterator<Item = &'w Word>) -> Vec<String> {
        let arguments = |(name, value): &Word| match value {
            None => vec![format!("--{name}")],
            Some(file) if name.is_empty() && file.starts_with('-') && file != "-" => vec![format!("./{file}")],
            Some(file) if name.is_empty() => vec![file.clone()],
            Some(value) if value.starts_with('-') || self.argument(name).is_some_and(Arg::is_require_equals_set) => {
                vec![format!("--{name}={value}")]
            }
            Some(value) => vec![format!("--{name}"), value.clone()],
        };
        words.into_iter().flat_map(arguments).collect()
    }
}

/// Each use of an argument, with its position.
fn uses(argument: &Arg, matches: &ArgMatches) -> Vec<(usize, Word)> {
    let id = argument.get_id().as_str();
    if matches.value_source(id) != Some(ValueSource::CommandLine) {
        return Vec::new();
    }
    let word = |raw: &std::ffi::OsStr| {
        let has_value = argument.get_action().takes_values() && !(argument.is_require_equals_set() && raw.is_empty());
        (argument.get_long().unwrap_or_default().to_owned(), has_value.then(|| raw.to_string_lossy().into_owned()))
    };
    matches.indices_of(id).into_iter().flatten().zip(matches.get_raw(id).into_iter().flatten().map(word)).collect()
}
