//! The flags of `failopen inject`.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::cli::live;
use crate::cli::process::Failure;
use crate::sidecar::config::ServiceName;
use crate::tools::inject::{Amounts, Form, GivenSecret, Options, Request, object_name, reversible_flags};

#[derive(Args)]
pub(in crate::cli) struct Manifest {
    /// YAML or JSON manifests, or - for standard input
    #[arg(default_value = "-")]
    pub(super) file: PathBuf,
}

#[derive(Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    pub(super) manifest: Manifest,
    /// The failopen image to run
    #[arg(long)]
    image: String,
    /// Also cover this Service: for a validating webhook, or one that registers itself. May be repeated
    #[arg(long, value_name = "[NAMESPACE/]NAME[:PORT]")]
    service: Vec<ServiceName>,
    /// The workload behind a Service whose selector matches no pod template
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// Exit 1, with no output, if there is nothing to cover or a mutating webhook is skipped
    #[arg(long)]
    pub(super) strict: bool,
    /// Also write the report to this file, as JSON, even if inject refuses
    #[arg(long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,
    /// Inherit (the default); Watch, or Fail, which changes no answer; Repair, which drops no patch; or Ignore, which applies only to paths whose hooks are all Ignore
    #[arg(long)]
    policy: Option<String>,
    /// A file with the list for FAILOPEN_RULES
    #[arg(long, value_name = "FILE")]
    pub(super) rules: Option<PathBuf>,
    /// Also read rules from the key rules.yaml of this ConfigMap, which need not exist yet, with no restart
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    rules_configmap: Option<String>,
    /// Label what is let through with failopen/skipped, while a mutating hook is Ignore. Implies --cluster
    #[arg(long)]
    mark: bool,
    /// Write a WebhookSkipped Event for what goes on without the webhook. Adds a role that may write Events
    #[arg(long)]
    events: bool,
    /// Keep the last bad patches with their reviews, for `failopen status --capture`. They hold objects' values
    #[arg(long)]
    capture: bool,
    /// Any other setting, such as REPAIR=true. May be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// The port that failopen listens on [default: 19443, or the next one that is free]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Take the webhook's port, and move the webhook by the argument or variable that states it, or by adding ARG.
    /// This is the default on 443 and 10250, and wherever it saves a second step
    #[arg(long, value_name = "ARG", num_args = 0..=1, require_equals = true, default_missing_value = "")]
    #[arg(conflicts_with_all = ["port", "standalone"])]
    keep_port: Option<String>,
    /// Mount the certificate from this Secret, for a webhook that reads it through the API. Repeat it for each Service
    #[arg(long, value_name = "[SERVICE=]NAME[:CERT_KEY:KEY_KEY]", value_parser = GivenSecret::leaf)]
    tls_secret: Vec<GivenSecret>,
    /// Mount the CA that the webhook signs its own certificate from. This hands failopen that CA's key
    #[arg(long, value_name = "[SERVICE=]NAME", value_parser = GivenSecret::ca)]
    ca_secret: Vec<GivenSecret>,
    /// A Secret to pull the image with. May be repeated
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    image_pull_secret: Vec<String>,
    /// The container's resource requests [default: cpu=25m,memory=32Mi]
    #[arg(long, value_name = "cpu=N,memory=N")]
    requests: Option<Amounts>,
    /// Its limits [default: the memory that its settings may need]
    #[arg(long, value_name = "cpu=N,memory=N")]
    limits: Option<Amounts>,
    /// Let failopen watch the cluster, to follow each hook's failurePolicy and for CHECKS=admit. Adds a read-only role
    #[arg(long)]
    cluster: bool,
    /// Add a native sidecar, which needs Kubernetes 1.33
    #[arg(long, conflicts_with = "standalone")]
    native: bool,
    /// Add a Deployment in front of the webhook, in place of a sidecar
    #[arg(long)]
    standalone: bool,
    /// The second step, once failopen's pods are ready: point the Service at them
    #[arg(long)]
    switch_service: bool,
    /// What to write
    #[arg(long, short, value_enum, ignore_case = true, default_value = "yaml")]
    output: Form,
    /// The version of Kubernetes, such as 1.34, which picks the API of admission policies [default: the cluster's with --live, or 1.36]
    #[arg(long, value_name = "VERSION", value_parser = minor_version)]
    kube_version: Option<u32>,
    /// Read the cluster in place of a file: the webhooks that --service names, or else every mutating one
    #[arg(long, conflicts_with = "file", help_heading = "Reading a cluster")]
    pub(super) live: bool,
    #[command(flatten)]
    pub(super) cluster_flags: live::Flags,
    #[command(flatten)]
    taken_back: TakenBack,
}

/// The flags that were given in their `--no-` form.
struct TakenBack(Vec<&'static str>);

impl Arguments {
    /// `rules` is the text of `--rules`.
    pub(super) fn request(&self, rules: Option<&str>) -> Result<Request, Failure> {
        if self.image.is_empty() || self.image.contains(|c: char| c.is_whitespace() || c.is_control()) {
            return Err(Failure::unusable("--image must be an image's name, with no white space"));
        }
        let mut options = Options {
            port: self.port,
            keep_port: self.keep_port.clone(),
            native: self.native,
            cluster: self.cluster,
            mark: self.mark,
            capture: self.capture,
            rules_config_map: self.rules_configmap.clone(),
            pull_secrets: self.image_pull_secret.clone(),
            requests: self.requests.clone(),
            limits: self.limits.clone(),
            ..Options::default()
        };
        let policy = self.policy.iter().map(|policy| format!("POLICY={policy}"));
        let events = self.events.then(|| "EVENTS=true".to_owned());
        let assignments =
            policy.chain(events).chain(rules.map(|rules| format!("RULES={rules}"))).chain(self.set.clone());
        let mut errors: Vec<_> = assignments.filter_map(|assignment| options.set(&assignment).err()).collect();
        errors.extend(options.check().err().into_iter().flatten());
        for given in [&self.tls_secret, &self.ca_secret] {
            if let Some(second) = given.iter().filter(|it| it.service.is_none()).nth(1) {
                errors.push(format!("--{} is given twice: say which is for which, as SERVICE=NAME", second.flag.name));
            }
        }
        errors.extend(self.check_source().map(str::to_owned));
        if !errors.is_empty() {
            return Err(Failure::Unusable(errors));
        }
        Ok(Request {
            image: self.image.clone(),
            services: self.service.clone(),
            workload: self.workload.clone(),
            options,
            secrets: [&self.tls_secret[..], &self.ca_secret].concat(),
            taken_back: self.taken_back.0.clone(),
            standalone: self.standalone,
            switch_service: self.switch_service,
            form: self.output,
            kube_minor: self.kube_version,
            is_live: self.live,
        })
    }

    fn check_source(&self) -> Option<&'static str> {
        if self.live && self.output == Form::Kustomize {
            return Some("a component patches a base, and not a cluster: give the base's manifests in place of --live");
        }
        self.cluster_flags.mistake(self.live)
    }
}

/// Takes a version as `kubectl version` or a provider prints it: `1.34`, `v1.34.3` or `1.34.3-gke.100`.
fn minor_version(text: &str) -> Result<u32, &'static str> {
    let rest = text.trim().trim_start_matches('v').strip_prefix("1.");
    rest.and_then(|rest| rest.split(['.', '-', '+']).next()?.parse().ok()).ok_or("give a version such as 1.34")
}

impl Args for TakenBack {
    fn augment_args(command: Command) -> Command {
        let negation = |name: &str| {
            let flag = command.get_arguments().find(|flag| flag.get_long() == Some(name));
            // What may be repeated can be taken back and given anew in one run.
            let opposite = flag.filter(|flag| !matches!(flag.get_action(), ArgAction::Append)).map(Arg::get_id);
            Arg::new(format!("no-{name}"))
                .long(format!("no-{name}"))
                .action(ArgAction::SetTrue)
                .conflicts_with_all(opposite.cloned())
                .help(format!("Take back an earlier run's --{name}"))
                .help_heading("Taking an option back, with all that it added")
        };
        let negations: Vec<_> = reversible_flags().map(negation).collect();
        command.args(negations)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TakenBack {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(reversible_flags().filter(|name| matches.get_flag(&format!("no-{name}"))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}
