//! `failopen inject` and `failopen uninject`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::input::{Input, is_stdin};
use super::process::{Failure, print, tell};
use crate::config::ServiceName;
use crate::inject::{self, Amounts, Options, Outcome, Request, TlsSecret, object_name};
use crate::yaml::Encoding;

#[derive(Args)]
pub(super) struct Manifest {
    /// YAML or JSON manifests, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    manifest: Manifest,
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
    strict: bool,
    /// Inherit (the default); Watch, or Fail, which changes no answer; or Ignore, which applies only to paths whose hooks are all Ignore
    #[arg(long)]
    policy: Option<String>,
    /// A file with the list for FAILOPEN_RULES
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// Also read rules from the key rules.yaml of this ConfigMap, which need not exist yet, with no restart
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    rules_configmap: Option<String>,
    /// Label what is let through with failopen/skipped, on paths whose hooks are all mutating and Ignore
    #[arg(long)]
    mark: bool,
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
    /// This is the default on 443 and 10250
    #[arg(long, value_name = "ARG", num_args = 0..=1, require_equals = true, default_missing_value = "")]
    #[arg(conflicts_with_all = ["port", "standalone"])]
    keep_port: Option<String>,
    /// Mount the certificate from this Secret, for a webhook that reads it through the API
    #[arg(long, value_name = "NAME[:CERT_KEY:KEY_KEY]")]
    tls_secret: Option<TlsSecret>,
    /// Mount the CA that the webhook signs its own certificate from. This hands failopen that CA's key
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    ca_secret: Option<String>,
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
    #[arg(long, short, value_enum, ignore_case = true, default_value = "yaml")]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Output {
    /// The manifests, in the form that they came in
    Yaml,
    /// A Kustomize component with the changes
    Kustomize,
}

pub(super) fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { manifest, image, policy, rules, set, output, .. } = arguments;
    if image.is_empty() || image.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err(Failure::unusable("--image must be an image's name, with no white space"));
    }
    if rules.as_deref().is_some_and(is_stdin) && is_stdin(&manifest.file) {
        return Err(Failure::unusable("only one file can be standard input"));
    }
    let rules = rules.as_deref().map(Input::read).transpose()?.map(|rules| format!("RULES={}", rules.text));
    let mut options = Options {
        port: arguments.port,
        keep_port: arguments.keep_port,
        tls_secret: arguments.tls_secret,
        ca_secret: arguments.ca_secret,
        native: arguments.native,
        cluster: arguments.cluster,
        mark: arguments.mark,
        capture: arguments.capture,
        rules_config_map: arguments.rules_configmap,
        pull_secrets: arguments.image_pull_secret,
        requests: arguments.requests,
        limits: arguments.limits,
        ..Options::default()
    };
    let assignments = policy.map(|policy| format!("POLICY={policy}")).into_iter().chain(rules).chain(set);
    let mut errors: Vec<_> = assignments.filter_map(|assignment| options.set(&assignment).err()).collect();
    errors.extend(options.check().err().into_iter().flatten());
    if !errors.is_empty() {
        return Err(Failure::Unusable(errors));
    }

    let (input, documents) = Input::read_manifests(&manifest.file)?;
    let as_component = output == Output::Kustomize;
    let Arguments { service: services, workload, standalone, switch_service, strict, .. } = arguments;
    let request = Request { image, services, workload, options, standalone, switch_service, strict, as_component };
    finish(
        inject::inject(&input.text, &documents, &request),
        if as_component { Encoding::Utf8 } else { input.encoding },
    )
}

pub(super) fn undo(manifest: &Manifest) -> Result<(), Failure> {
    let (input, documents) = Input::read_manifests(&manifest.file)?;
    finish(inject::uninject(&input.text, &documents), input.encoding)
}

fn finish(outcome: Result<Outcome, String>, encoding: Encoding) -> Result<(), Failure> {
    let Outcome { output, report } = outcome.map_err(Failure::failed)?;
    print(&encoding.encode(&output))?;
    report.iter().for_each(|line| tell(line));
    Ok(())
}
