//! One hook, with what answers its calls.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;

use super::backend::{Backend, Reach};
use super::context::Context;
use super::report::{Audit, BreakGlass, Conclusion, Id, Row, Statement, Subject};
use super::sidecar::Sample;
use crate::policy::{Choice, Policy};
use crate::tools::calls::Calls;
use crate::tools::inject::RELEASE_IMAGE;
use crate::tools::manifest::{Hook, Matcher};
use crate::tools::shell::{failopen, to_shell};

pub(super) struct AuditedHook<'m> {
    pub hook: Hook<'m>,
    pub matcher: Matcher<'m>,
    pub context: &'m Context<'m>,
    pub path: String,
    backend: Rc<Backend<'m>>,
}

impl<'m> Deref for AuditedHook<'m> {
    type Target = Backend<'m>;

    fn deref(&self) -> &Backend<'m> {
        &self.backend
    }
}

impl<'m> AuditedHook<'m> {
    pub fn new(context: &'m Context<'m>, hook: Hook<'m>, backend: Rc<Backend<'m>>) -> Self {
        Self { hook, matcher: Matcher::new(hook), context, path: hook.path(), backend }
    }

    pub fn row(&self) -> Row {
        let Self { hook, context: Context { topology, .. }, .. } = self;
        Row {
            name: hook.name().to_owned(),
            configuration: hook.configuration.name().to_owned(),
            kind: hook.kind(),
            failure_policy: hook.failure_policy(),
            timeout_seconds: hook.timeout_seconds(),
            workloads: self.workloads.iter().map(|&id| topology.object(id).to_string()).collect(),
            service: self.service(),
            covered: self.reach == Reach::Covered,
            image: Some(Vec::from_iter(self.images.clone()).join(", ")).filter(|it| !it.is_empty()),
            policy: self.choose(&Sample::BLANK).map(|choice| choice.policy.name()),
            conditions: self.conditions.clone(),
            calls: self.calls(),
        }
    }

    pub fn report(&self, audit: &mut Audit, id: Id, conclusion: Option<Conclusion>) {
        let (Self { hook, context, .. }, Some(conclusion)) = (self, conclusion) else { return };
        let is_refusing = id.fails_calls() && !matches!(conclusion, Conclusion::Unknown(_));
        let subject = Subject {
            hook: hook.name().to_owned(),
            configuration: Some(hook.configuration.name().to_owned()),
            workload: self.workloads.first().map(|&id| context.topology.object(id).to_string()),
            service: self.service(),
            ignores: hook.ignores(),
            opening: if is_refusing { self.break_glass() } else { BreakGlass::default() },
        };
        audit.add(id, subject, conclusion);
    }

    fn service(&self) -> Option<String> {
        self.hook.service().map(|it| format!("Service {}", it.without_port()))
    }

    /// A strategic merge patch finds the hook by its name, wherever it stands in the list by then.
    fn break_glass(&self) -> BreakGlass {
        let Self { hook, context, .. } = self;
        let can_refuse = !hook.ignores() && hook.has_rules() && hook.configuration.has_uid();
        let set = |policy: &str| {
            let patch = json!({"webhooks": [{"name": hook.name(), "failurePolicy": policy}]}).to_string();
            can_refuse.then(|| context.kubectl("", &["patch", &hook.configuration.reference(), "-p", &patch]))
        };
        BreakGlass { break_glass: set("Ignore"), undo: set("Fail") }
    }

    /// `None` for a file, and for a conversion webhook.
    pub fn calls(&self) -> Option<Calls> {
        Some(self.context.live?.counts.as_ref().filter(|_| !self.hook.is_conversion())?.of(self.hook))
    }

    /// Says that so many of its calls went one way.
    pub fn share_of_calls(&self, count: u64) -> String {
        let (name, total) = (self.hook.name(), self.calls().unwrap_or_default().total);
        let is_shared = self.context.names.get(&(name, self.hook.kind())).is_some_and(|&hooks| hooks > 1);
        let others =
            if is_shared { ", and to the other hooks of that name, which the apiserver counts together" } else { "" };
        format!("{count} of {total} calls to {name}{others}")
    }

    /// How many pods the webhook's workloads have in all. `None` if one is a DaemonSet.
    pub fn replicas(&self) -> Option<u64> {
        let Self { context, .. } = self;
        let count = |&id: &_| {
            let least = context.autoscaler_of(id, &self.namespace).map_or(0, |autoscaler| autoscaler.min_replicas());
            context.topology.workload(id).replicas().map(|replicas| if replicas == 0 { 0 } else { replicas.max(least) })
        };
        self.workloads.iter().map(count).sum::<Option<u64>>().filter(|_| !self.workloads.is_empty())
    }

    /// How its failopen would treat such a request.
    pub fn choose(&self, sample: &Sample<'_>) -> Option<Choice> {
        Some(self.sidecar.as_ref()?.choose(&self.path, sample))
    }

    /// Every policy that its failopen may apply to a request of this hook's.
    pub fn policies(&self) -> Option<Vec<Policy>> {
        Some(self.sidecar.as_ref()?.policies_on(&self.path))
    }

    /// How long a hung call for this request lasts.
    pub fn wait(&self, sample: &Sample<'_>) -> Duration {
        let timeout = Duration::from_secs(self.hook.timeout_seconds());
        self.sidecar.as_ref().map_or(timeout, |sidecar| sidecar.wait(&self.path, sample, timeout))
    }

    /// Ends a cure that starts with `lead` by having `inject` cover this hook, in the way that it is covered now.
    pub fn inject_with(&self, statement: Statement, lead: &str, flags: &[&str]) -> Statement {
        let Self { hook, context: context @ Context { topology, .. }, .. } = self;
        let image: &[&str] = if RELEASE_IMAGE.is_some() { &[] } else { &["--image", "IMAGE"] };
        let mut words = failopen(&[&["inject"], image, flags].concat());
        let labels_itself =
            self.workloads.iter().find(|&&id| topology.assumed_labels(id).is_some_and(|it| !it.is_empty()));
        words.extend(
            labels_itself.into_iter().flat_map(|&id| ["--workload", topology.object(id).name()]).map(Into::into),
        );
        if self.policy_cover.is_none() {
            let named = hook.service().filter(|_| !hook.is_mutating());
            words.extend(named.into_iter().flat_map(|it| ["--service".to_owned(), it.name]));
            return statement.with_command(format!("{lead}, pipe its manifests through"), to_shell(&words));
        }
        // The new policy replaces the old one, so it must cover the workload's other Services too.
        let beside = self.workloads.iter().flat_map(|&id| topology.hooks_of(id)).filter(|hook| hook.is_mutating());
        let services = beside.chain([*hook]).filter_map(|hook| Some(hook.service()?.to_string()));
        words.extend(["--live", "--output", "admission-policy"].map(str::to_owned));
        words.extend(services.collect::<BTreeSet<_>>().into_iter().flat_map(|name| ["--service".to_owned(), name]));
        let command = format!("{} | {}", context.on_cluster(words), context.kubectl("", &["apply", "-f", "-"]));
        statement.with_command(format!("{lead}, write its policy again"), command)
    }
}
