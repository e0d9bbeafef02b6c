//! What the operator asks for. Each option is declared once, in the list below. Its flag, its `--no-` form, its field in
//! the record and its name in a cure all follow from that.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde::{Deserialize, Serialize};

use super::image::{self, RELEASE_IMAGE};
use crate::sidecar::config::table::{self, PREFIX};
use crate::sidecar::config::{ServiceName, Settings, values};
use crate::verdict::names::{is_config_key, is_dns_subdomain};
use crate::verdict::quantity::Quantity;

/// Each entry is an option's help, its variant of `Flag`, its flag, and its field.
macro_rules! options {
    (
        stored { $($(#[$s_meta:meta])* $s_flag:ident $s_name:literal $s_field:ident: $s_type:ty,)* }
        reversible { $($(#[$r_meta:meta])* $r_flag:ident $r_name:literal $r_field:ident: $r_type:ty,)* }
        for_one_run { $($(#[$o_meta:meta])* $o_flag:ident $o_name:literal $o_field:ident: $o_type:ty,)* }
    ) => {
        #[derive(Args, Clone, Default)]
        pub(crate) struct Options {
            $($(#[$o_meta])* #[arg(long = $o_name, verbatim_doc_comment)] pub $o_field: $o_type,)*
            $($(#[$r_meta])* #[arg(long = $r_name, verbatim_doc_comment)] pub $r_field: $r_type,)*
            #[command(flatten)]
            pub stored: StoredOptions,
            #[command(flatten)]
            pub taken_back: TakenBack,
        }

        // The options that the record holds as they are. These names are stored data.
        #[derive(Args, Clone, Default, Serialize, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub(crate) struct StoredOptions {
            /// Settings by name, less the prefix. An empty value takes back what an earlier run set.
            #[arg(skip)]
            #[serde(skip_serializing_if = "is_unset")]
            pub settings: BTreeMap<String, String>,
            $($(#[$s_meta])* #[arg(long = $s_name, verbatim_doc_comment)]
            #[serde(skip_serializing_if = "is_unset")] pub $s_field: $s_type,)*
        }

        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(dead_code, reason = "not every flag is part of a cure")]
        pub(crate) enum Flag { $($s_flag,)* $($r_flag,)* $($o_flag,)* }

        impl Flag {
            const REVERSIBLE: &[Self] = &[$(Self::$r_flag,)* $(Self::$s_flag,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$s_flag => $s_name,)* $(Self::$r_flag => $r_name,)* $(Self::$o_flag => $o_name,)* }
            }
        }

        impl StoredOptions {
            /// Which fields are set.
            pub(super) fn flags(&self) -> Vec<Flag> {
                [$((!is_unset(&self.$s_field)).then_some(Flag::$s_flag),)*].into_iter().flatten().collect()
            }

            /// Gives a flag's field the value that it has in `other`.
            pub(super) fn copy(&mut self, flag: Flag, other: &Self) {
                match flag {
                    $(Flag::$s_flag => self.$s_field.clone_from(&other.$s_field),)*
                    _ => {}
                }
            }
        }
    };
}

// The groups of `--help`. A flag that is in none is a common one, which `-h` shows too.
const WEBHOOKS: &str = "Which webhooks";
const FAULTS: &str = "What the sidecar does about a fault";
const CERTIFICATE: &str = "The certificate";
const PLACE: &str = "Where the sidecar runs";
pub(crate) const OUTPUT: &str = "Output";

options! {
    stored {
        /// The port that failopen listens on [default: 10250, or the next one that is free]
        #[arg(value_parser = clap::value_parser!(u16).range(1..), help_heading = PLACE)]
        Port "port" port: Option<u16>,
        /// Take the webhook's port, and move the webhook by the argument or variable that states it,
        /// or by adding ARG
        #[arg(value_name = "ARG", num_args = 0..=1, require_equals = true, default_missing_value = "")]
        #[arg(conflicts_with_all = ["port", "standalone"], help_heading = PLACE)]
        KeepPort "keep-port" keep_port: Option<String>,
        /// Add a native sidecar, which needs Kubernetes 1.33
        #[arg(conflicts_with = "standalone", help_heading = PLACE)]
        Native "native" native: bool,
        /// Let failopen watch the cluster, to follow each hook's failurePolicy. Adds a read-only role
        #[arg(help_heading = FAULTS)]
        Cluster "cluster" cluster: bool,
        /// Label what is let through with failopen/skipped
        ///
        /// It implies --cluster
        Mark "mark" mark: bool,
        /// Keep the last bad patches with their reviews, which hold objects' values
        #[arg(help_heading = FAULTS)]
        Capture "capture" capture: bool,
        /// A ConfigMap with rules that need no restart
        ///
        /// They are in its key rules.yaml. It need not exist yet
        #[arg(value_name = "NAME", value_parser = object_name)]
        RulesConfigMap "rules-configmap" rules_config_map: Option<String>,
        /// A Secret to pull the image with. May be repeated
        #[arg(value_name = "NAME", value_parser = object_name, help_heading = PLACE)]
        PullSecret "image-pull-secret" pull_secrets: Vec<String>,
        /// The container's resource requests [default: cpu=25m,memory=32Mi]
        #[arg(value_name = "cpu=N,memory=N", help_heading = PLACE)]
        Requests "requests" requests: Option<Amounts>,
        /// Its limits [default: the memory that its settings may need]
        #[arg(value_name = "cpu=N,memory=N", help_heading = PLACE)]
        Limits "limits" limits: Option<Amounts>,
    }
    // The record holds what these led to: a setting, a sidecar's Secret, or that there is a sidecar at all.
    reversible {
        /// Also cover this Service: a validating webhook, or one that registers itself. May be repeated
        #[arg(value_name = "[NAMESPACE/]NAME[:PORT]", help_heading = WEBHOOKS)]
        Service "service" services: Vec<ServiceName>,
        /// The workload behind a Service whose selector matches no pod template
        #[arg(value_name = "NAME", help_heading = WEBHOOKS)]
        Workload "workload" workload: Option<String>,
        /// Inherit (the default), Watch, Repair or Ignore
        ///
        /// Watch changes no answer, and Repair drops no patch. Ignore applies only to paths whose
        /// hooks are all Ignore
        Policy "policy" policy: Option<String>,
        /// A file with the list for FAILOPEN_RULES
        #[arg(value_name = "FILE", help_heading = FAULTS)]
        Rules "rules" rules: Option<PathBuf>,
        /// Write an Event for what is let through
        ///
        /// It adds a role that may write Events
        Events "events" events: bool,
        /// Any other setting, such as REPAIR=true. May be repeated
        #[arg(value_name = "NAME=VALUE", help_heading = FAULTS)]
        Set "set" set: Vec<String>,
        /// Mount the webhook's certificate from this Secret. Repeat it for each Service
        #[arg(value_name = "[SERVICE=]NAME[:CERT_KEY:KEY_KEY]", value_parser = GivenSecret::leaf)]
        #[arg(help_heading = CERTIFICATE)]
        TlsSecret "tls-secret" tls_secrets: Vec<GivenSecret>,
        /// Mount the CA that the webhook signs its own certificate from. This hands failopen its key
        #[arg(value_name = "[SERVICE=]NAME", value_parser = GivenSecret::ca, help_heading = CERTIFICATE)]
        CaSecret "ca-secret" ca_secrets: Vec<GivenSecret>,
        /// Add a Deployment in front of the webhook, in place of a sidecar
        #[arg(help_heading = PLACE)]
        Standalone "standalone" standalone: bool,
        /// The second step, once failopen's pods are ready: point the Service at them
        #[arg(help_heading = PLACE)]
        SwitchService "switch-service" switch_service: bool,
    }
    for_one_run {
        /// The failopen image. A release knows its own
        ///
        /// A build from source does not, and needs this flag
        Image "image" image: Option<String>,
        /// Fail if a mutating webhook is left out
        ///
        /// It also fails if there is nothing to cover
        Strict "strict" strict: bool,
        /// Leave out the webhooks that have no failopen yet, for an upgrade
        #[arg(help_heading = WEBHOOKS)]
        CoveredOnly "covered-only" covered_only: bool,
        /// yaml (default), kustomize or admission-policy
        #[arg(short = 'o', value_name = "OUTPUT", value_enum, ignore_case = true, default_value = "yaml")]
        #[arg(hide_default_value = true, hide_possible_values = true)]
        Output "output" form: Form,
        /// The version of Kubernetes, such as 1.34, which picks the API of admission policies
        /// [default: the cluster's with --live, or 1.36]
        #[arg(value_name = "VERSION", value_parser = minor_version, help_heading = OUTPUT)]
        KubeVersion "kube-version" kube_minor: Option<u32>,
        /// Read the cluster in place of a file
        ///
        /// It covers the webhooks that --service names, or else every mutating one
        #[arg(conflicts_with = "file")]
        Live "live" live: bool,
    }
}

pub(super) fn is_unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What the plan is written as.
#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Form {
    /// The manifests, in the form that they came in
    #[default]
    Yaml,
    /// A Kustomize component with the changes
    Kustomize,
    /// MutatingAdmissionPolicies, which add the sidecar to pods as they are created
    AdmissionPolicy,
}

impl Options {
    /// Turns the flags that stand for settings into those, and finds mistakes before any manifest is read.
    pub fn checked(mut self, text_of_rules: Option<&str>) -> Result<Self, Vec<String>> {
        image::check(self.image.as_deref()).map_err(|problem| vec![problem.to_owned()])?;
        let named =
            [("POLICY", self.policy.as_deref()), ("EVENTS", self.events.then_some("true")), ("RULES", text_of_rules)];
        let named = named.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?)));
        let mut errors: Vec<_> = named.chain(self.set.clone()).filter_map(|it| self.stored.set(&it).err()).collect();
        errors.extend(self.stored.parse_alone().err().into_iter().flatten());
        for given in [&self.tls_secrets, &self.ca_secrets] {
            if let Some(GivenSecret { flag, .. }) = given.iter().filter(|it| it.service.is_none()).nth(1) {
                errors.push(format!("--{} is given twice: say which is for which, as SERVICE=NAME", flag.name()));
            }
        }
        if self.live && self.form == Form::Kustomize {
            errors.push(
                "a component patches a base, and not a cluster: give the base's manifests in place of --live".into(),
            );
        }
        if errors.is_empty() { Ok(self) } else { Err(errors) }
    }

    /// Only options that have been [checked](Self::checked) are sure to have one.
    pub(super) fn image(&self) -> &str {
        self.image.as_deref().or(RELEASE_IMAGE).unwrap_or_default()
    }

    pub(super) fn secrets(&self) -> impl Iterator<Item = &GivenSecret> + Clone {
        self.tls_secrets.iter().chain(&self.ca_secrets)
    }

    /// The names of the workload and of the Secrets that the flags give.
    pub fn names(&self) -> Vec<&str> {
        self.secrets().map(|given| &*given.secret.name).chain(self.workload_name()).collect()
    }

    /// As in `kubectl`, a kind may come before the name in `--workload`.
    pub(super) fn workload_name(&self) -> Option<&str> {
        self.workload.as_deref()?.rsplit('/').next()
    }

    /// What messages call the input.
    pub(super) fn source(&self) -> &'static str {
        if self.live { "the cluster" } else { "the input" }
    }

    pub(super) fn takes_back(&self, flag: Flag) -> bool {
        self.taken_back.0.contains(&flag)
    }
}

impl StoredOptions {
    /// Takes `NAME=VALUE`, with or without the prefix.
    fn set(&mut self, assignment: &str) -> Result<(), String> {
        let (name, value) =
            assignment.split_once('=').ok_or_else(|| format!("--set {assignment:?} is not NAME=VALUE"))?;
        let name = name.trim().to_uppercase();
        let name = name.strip_prefix(PREFIX).unwrap_or(&name);
        match name {
            _ if !table::is_known(name) => {
                Err(format!("--set {name:?} is not a setting; the nearest is {}", table::nearest(name)))
            }
            "LISTEN_ADDR" => Err("--set LISTEN_ADDR would leave the Service behind: use --port".to_owned()),
            _ if self.settings.insert(name.to_owned(), value.to_owned()).is_some_and(|other| other != value) => {
                Err(format!("{PREFIX}{name} is given twice"))
            }
            _ => Ok(()),
        }
    }

    /// The flag that gives a setting.
    pub(super) fn flag_of(setting: &str) -> Flag {
        match setting {
            "POLICY" => Flag::Policy,
            "RULES" => Flag::Rules,
            "EVENTS" => Flag::Events,
            _ => Flag::Set,
        }
    }

    pub(super) fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// Whether `--policy` is spelt so, in any case.
    pub(super) fn has_policy(&self, name: &str) -> bool {
        self.setting("POLICY").is_some_and(|policy| policy.eq_ignore_ascii_case(name))
    }

    /// Parses the settings as the server will, over `base`. Whether they may use the cluster is the caller's to check.
    pub(super) fn parse(&self, base: &[(&str, String)]) -> Result<Settings, Vec<String>> {
        Settings::parse(&|name| {
            let name = name.strip_prefix(PREFIX)?;
            let given = self.settings.get(name).filter(|value| !value.trim().is_empty());
            let value = given.or(base.iter().find(|(key, _)| *key == name).map(|(_, value)| value)).cloned();
            value.or((name == "KUBECONFIG").then(|| "-".to_owned()))
        })
    }

    /// The same, with stand-ins for the settings that depend on the webhook.
    pub(super) fn parse_alone(&self) -> Result<Settings, Vec<String>> {
        let mut base = vec![("UPSTREAM", "https://127.0.0.1:1"), ("LISTEN_ADDR", ":0")];
        if self.setting("TLS_DIR").or(self.setting("TLS_CA_DIR")).is_none() {
            base.extend([("TLS_CERT", "-"), ("TLS_KEY", "-")]);
        }
        self.parse(&base.into_iter().map(|(name, value)| (name, value.to_owned())).collect::<Vec<_>>())
    }

    /// A mark is safe only while the hook is Ignore, which takes the cluster to tell.
    pub(super) fn follows_hooks(&self) -> bool {
        self.cluster || self.mark
    }

    /// Whether failopen gets a token and a role.
    pub(super) fn uses_cluster(&self) -> bool {
        self.follows_hooks() || self.setting("EVENTS").is_some_and(|value| values::boolean(value) == Ok(true))
    }

    /// Whether the operator has named the certificate's two files.
    pub(super) fn names_pair(&self) -> bool {
        self.setting("TLS_CERT").or(self.setting("TLS_KEY")).is_some()
    }

    /// Those of `wanted` that are set.
    pub(super) fn flags_among(&self, wanted: &[Flag]) -> Vec<Flag> {
        self.flags().into_iter().filter(|flag| wanted.contains(flag)).collect()
    }

    /// `--port` or `--keep-port`, whichever there is.
    pub(super) fn choice_of_port(&self) -> Option<Flag> {
        self.flags_among(&[Flag::Port, Flag::KeepPort]).pop()
    }

    /// These options, and those of `earlier` that they do not replace. A new choice of port replaces either flag.
    pub(super) fn over(&self, earlier: Option<&Self>) -> Self {
        let mut all = earlier.cloned().unwrap_or_default();
        all.settings.extend(self.settings.clone());
        all.settings.retain(|_, value| !value.trim().is_empty());
        let ports = self.choice_of_port().map(|_| [Flag::Port, Flag::KeepPort]).into_iter().flatten();
        self.flags().into_iter().chain(ports).for_each(|flag| all.copy(flag, self));
        all
    }

    /// What these options have and `given` has not, as flags. Only the policy shows its value.
    pub(super) fn kept_besides(&self, given: &Self) -> Vec<String> {
        let setting = |(name, value): (&String, &String)| match Self::flag_of(name) {
            Flag::Policy => format!("--policy {value}"),
            Flag::Set => format!("--set {name}"),
            flag => format!("--{}", flag.name()),
        };
        let settings = self.settings.iter().filter(|(name, _)| !given.settings.contains_key(*name)).map(setting);
        let others = self.flags().into_iter().filter(|flag| !given.flags().contains(flag));
        settings.chain(others.map(|flag| format!("--{}", flag.name()))).collect()
    }
}

/// The flags that were given in their `--no-` form.
#[derive(Clone, Default)]
pub(crate) struct TakenBack(pub(super) Vec<Flag>);

impl TakenBack {
    /// What `--help` says of all the `--no-` forms.
    pub fn help() -> String {
        let names: Vec<_> = Flag::REVERSIBLE.iter().map(|flag| format!("--no-{}", flag.name())).collect();
        let text = format!(
            "On its own output, inject keeps the options of the earlier run. These take one back, with all that it added: {}",
            names.join(", ")
        );
        let layout = textwrap::Options::new(72).word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::fill(&text, layout)
    }
}

impl Args for TakenBack {
    fn augment_args(command: Command) -> Command {
        let negation = |flag: &Flag| {
            let name = flag.name();
            let flag = command.get_arguments().find(|flag| flag.get_long() == Some(name));
            // What may be repeated can be taken back and given anew in one run.
            let opposite = flag.filter(|flag| !matches!(flag.get_action(), ArgAction::Append)).map(Arg::get_id);
            Arg::new(format!("no-{name}"))
                .long(format!("no-{name}"))
                .action(ArgAction::SetTrue)
                .conflicts_with_all(opposite.cloned())
                .hide(true)
        };
        let negations: Vec<_> = Flag::REVERSIBLE.iter().map(negation).collect();
        command.args(negations)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TakenBack {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(Flag::REVERSIBLE.iter().copied().filter(|it| matches.get_flag(&format!("no-{}", it.name()))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

/// `NAME[:CERT_KEY:KEY_KEY]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct TlsSecret {
    pub name: String,
    #[serde(default, skip_serializing_if = "is_unset")]
    pub keys: Option<(String, String)>,
}

impl fmt::Display for TlsSecret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name)?;
        self.keys.as_ref().map_or(Ok(()), |(cert, key)| write!(out, ":{cert}:{key}"))
    }
}

/// One use of `--tls-secret` or `--ca-secret`.
#[derive(Clone)]
pub(crate) struct GivenSecret {
    pub(super) flag: Flag,
    /// Its value as it was typed.
    pub(super) typed: String,
    /// The Service that it is for, if it names one.
    pub(super) service: Option<ServiceName>,
    pub(super) secret: TlsSecret,
}

impl GivenSecret {
    fn leaf(text: &str) -> Result<Self, &'static str> {
        let (service, rest) = text.split_once('=').map_or((None, text), |(service, rest)| (Some(service), rest));
        let (name, keys) = match rest.split(':').collect::<Vec<_>>()[..] {
            [name] if is_dns_subdomain(name) => (name, None),
            [name, cert, key] if is_dns_subdomain(name) && is_config_key(cert) && is_config_key(key) => {
                (name, Some((cert.to_owned(), key.to_owned())))
            }
            _ => return Err("give a Secret's name, or NAME:CERT_KEY:KEY_KEY"),
        };
        let (service, secret) = (service.map(str::parse).transpose()?, TlsSecret { name: name.to_owned(), keys });
        Ok(Self { flag: Flag::TlsSecret, typed: text.to_owned(), service, secret })
    }

    fn ca(text: &str) -> Result<Self, &'static str> {
        object_name(text.rsplit('=').next().unwrap_or(text))?;
        Ok(Self { flag: Flag::CaSecret, ..Self::leaf(text)? })
    }
}

/// `cpu=100m,memory=256Mi`, as `kubectl set resources` takes it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Amounts(pub(super) BTreeMap<String, String>);

impl FromStr for Amounts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let amount = |pair: &str| {
            let (name, value) = pair.split_once('=').map(|(name, value)| (name.trim().to_lowercase(), value.trim()))?;
            let is_valid =
                matches!(&*name, "cpu" | "memory" | "ephemeral-storage") && Quantity::parse(value)?.nanos()? >= 0;
            is_valid.then(|| (name, value.to_owned()))
        };
        let amounts = text.split(',').map(amount).collect::<Option<_>>();
        amounts.map(Self).ok_or("give amounts of cpu, memory or ephemeral-storage, such as cpu=100m,memory=256Mi")
    }
}

pub(crate) fn object_name(text: &str) -> Result<String, &'static str> {
    is_dns_subdomain(text).then(|| text.to_owned()).ok_or("this is not the name of an object")
}

/// Takes a version as `kubectl version` or a provider prints it: `1.34`, `v1.34.3` or `1.34.3-gke.100`.
fn minor_version(text: &str) -> Result<u32, &'static str> {
    let rest = text.trim().trim_start_matches('v').strip_prefix("1.");
    rest.and_then(|rest| rest.split(['.', '-', '+']).next()?.parse().ok()).ok_or("give a version such as 1.34")
}
