//! One hook, with what answers it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::backend::{Backend, Reach};
use super::context::Context;
use super::report::Row;
use super::sidecar::Sample;
use crate::tools::inject;
use crate::tools::manifest::{Hook, Match, Request, Webhook};
use crate::tools::shell::to_shell;

pub(super) struct AuditedHook<'m> {
    pub webhook: Webhook<'m>,
    pub hook: &'m Hook,
    pub backend: Backend<'m>,
    pub context: &'m Context<'m>,
}

impl AuditedHook<'_> {
    pub fn row(&self) -> Row {
        let Self { hook, backend, context, .. } = self;
        let covered = backend.reach == Reach::Covered;
        let service_port = hook.service_ports.first().filter(|_| covered);
        Row {
            name: hook.name.clone(),
            configuration: self.webhook.configuration.name().to_owned(),
            kind: hook.kind(),
            failure_policy: hook.policy(),
            timeout_seconds: hook.timeout_seconds,
            workloads: backend.workloads.iter().map(|&id| context.manifests.object(id).to_string()).collect(),
            covered,
            policy: backend.sidecar.as_ref().map(|sidecar| sidecar.choose(&Sample::BLANK).policy.name()),
            conditions: service_port.map(|&it| inject::conditions(context.manifests, it)).unwrap_or_default(),
        }
    }

    pub fn matches(&self, request: &Request<'_>) -> Match {
        self.context.namespaces.matches(self.webhook, request)
    }

    /// How long a hung call for this request lasts.
    pub fn wait(&self, sample: &Sample<'_>) -> Duration {
        let timeout = Duration::from_secs(self.hook.timeout_seconds);
        self.backend.sidecar.as_ref().map_or(timeout, |sidecar| sidecar.wait(sample, timeout))
    }

    /// The end of a message: the command that has `inject` cover this hook, in the way that it is covered now.
    pub fn inject_with(&self, flags: &[&str]) -> String {
        let start = ["failopen", "inject", "--image", "IMAGE"];
        let mut words: Vec<_> = start.iter().chain(flags).map(|&word| word.to_owned()).collect();
        if self.backend.policy_cover.is_none() {
            let named = self.hook.service.iter().filter(|_| !self.hook.is_mutating);
            words.extend(named.flat_map(|service| ["--service".to_owned(), service.name.clone()]));
            return format!("pipe its manifests through: {}", to_shell(&words));
        }
        // The new policy replaces the old one, so it must cover the workload's other Services too.
        let is_beside = |hook: &&Hook| hook.targets.iter().any(|it| self.backend.workloads.contains(&it.workload));
        let hooks = self.context.hooks.iter().filter(|hook| hook.is_mutating).filter(is_beside).chain([self.hook]);
        let services = hooks.filter_map(|hook| Some(hook.service.as_ref()?.to_string()));
        words.extend(["--live", "--output", "admission-policy"].map(str::to_owned));
        words.extend(services.collect::<BTreeSet<_>>().into_iter().flat_map(|name| ["--service".to_owned(), name]));
        let (write, apply) = (self.context.on_cluster(words), self.context.kubectl("", &["apply", "-f", "-"]));
        format!("write its policy again, adding the flags that you gave before: {write} | {apply}")
    }
}
