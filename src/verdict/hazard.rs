//! Patches that are forwarded and reported: those that the apiserver accepts and that do harm afterwards, and those
//! that it accepts only if a later webhook completes them.

use std::cell::LazyCell;

use super::case::Case;
use super::fault::{INCOMPLETE, LateStage, Located};
use super::json::{Json, ScanError};
use super::rule::{Check, Extent, Rule, Seen, all_containers, rule};
use super::validate::{Comparison, differences};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hazard {
    ReplicaSetTemplate,
    FinalizerRestored,
    RootUnderNonRoot,
    /// The `validate` stage finds this one, under the name of the rule that it breaks.
    Incomplete,
}

const REPLICA_SET_TEMPLATE: Rule = rule(
    "replica_set_template",
    "the patch changes the template of a Deployment's ReplicaSet, so its controller will make ReplicaSets without end",
    template_changed,
)
.hint("Patch the Deployment or its pods, and skip ReplicaSets that a Deployment controls.");

const FINALIZER_RESTORED: Rule = rule(
    "finalizer_restored",
    "the patch puts back a finalizer that this update removes, so the object will stay Terminating",
    finalizer_restored,
)
.hint("Add no finalizer once metadata.deletionTimestamp is set.");

const ROOT_UNDER_NON_ROOT: Rule = rule(
    "root_under_non_root",
    "the patch leaves a container with user 0 and runAsNonRoot, so the kubelet will never start it",
    root_under_non_root,
)
.hint("Give the container another user, or runAsNonRoot: false of its own. It inherits both fields from its pod.");

impl Hazard {
    pub const ALL: [Self; 4] =
        [Self::ReplicaSetTemplate, Self::FinalizerRestored, Self::RootUnderNonRoot, Self::Incomplete];

    /// `DROP_HAZARDS`.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        let parse = |name: &str| {
            let known = Self::ALL.into_iter().find(|hazard| hazard.label().eq_ignore_ascii_case(name));
            known.ok_or_else(|| format!("{name:?} is not one of {}", Self::ALL.map(Self::label).join(", ")))
        };
        let names = text.split(',').map(str::trim);
        names.filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case("none")).map(parse).collect()
    }

    pub fn label(self) -> &'static str {
        self.rule().map_or(INCOMPLETE, |rule| rule.name)
    }

    fn rule(self) -> Option<&'static Rule> {
        match self {
            Self::ReplicaSetTemplate => Some(&REPLICA_SET_TEMPLATE),
            Self::FinalizerRestored => Some(&FINALIZER_RESTORED),
            Self::RootUnderNonRoot => Some(&ROOT_UNDER_NON_ROOT),
            Self::Incomplete => None,
        }
    }

    /// Those to look for in a patch for this request, once it has passed the other stages.
    pub(super) fn possible_in(case: &Case<'_>) -> &'static [Self] {
        match (&*case.gvk.group, &*case.gvk.kind, &*case.review.field("subResource").text()) {
            ("apps", "ReplicaSet", "") => &[Self::ReplicaSetTemplate, Self::FinalizerRestored, Self::RootUnderNonRoot],
            (_, _, "") => &[Self::FinalizerRestored, Self::RootUnderNonRoot],
            ("", "Namespace", "finalize") => &[Self::FinalizerRestored],
            ("", "Pod", "ephemeralcontainers") => &[Self::RootUnderNonRoot],
            _ => &[],
        }
    }

    /// Where the patched object has this hazard.
    pub(super) fn find<'a>(self, case: &'a Case<'a>, after: Json<'a>) -> Result<Option<Located<'a>>, ScanError> {
        let Some(located) = self.first_against(case, after, case.review.field("object")) else { return Ok(None) };
        // The stored object can be large, so it is read only now.
        let holds = match self {
            // A patch that only undoes the request's own change keeps the template that the Deployment knows.
            Self::ReplicaSetTemplate if case.review.field("oldObject").exists() => {
                self.first_against(case, after, Json(&case.review.scan_old_object()?)).is_some()
            }
            Self::FinalizerRestored => Json(&case.review.scan_old_object()?).get("metadata").has("deletionTimestamp"),
            Self::ReplicaSetTemplate | Self::RootUnderNonRoot | Self::Incomplete => true,
        };
        Ok(holds.then_some(located))
    }

    /// Each rule compares `after` with [`Check::old`], which is `other`.
    fn first_against<'a>(self, case: &'a Case<'a>, after: Json<'a>, other: Json<'a>) -> Option<Located<'a>> {
        let mut check = Check::new(case, other, Extent::Touched);
        check.run(std::slice::from_ref(self.rule()?), after);
        Some(self.tag(check.finish().first()?.located()))
    }

    /// The same fault, as a case of this hazard.
    pub(super) fn tag(self, located: Located<'_>) -> Located<'_> {
        let stage = if self == Self::Incomplete { LateStage::Incomplete } else { LateStage::Hazard };
        Located { fault: located.fault.in_stage(stage).into(), ..located }
    }
}

/// The controller compares the two templates by meaning, and takes a ReplicaSet that differs for another's.
fn template_changed<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let is_deployment = |owner: Json<'_>| {
        owner.get("controller").is_true()
            && owner.get("kind").is("Deployment")
            && owner.get("apiVersion").text().starts_with("apps/")
    };
    if object.at(&["spec", "template"]).touched()
        && object.at(&["metadata", "ownerReferences"]).items().any(is_deployment)
    {
        let exempt = |owner: &str, field: &str| owner == "ReplicaSetSpec" && field != "template";
        differences(check, &Comparison { exempt: &exempt, of_pod: false, counts_gated: true }, object.get("spec"));
    }
}

/// Validation refuses a finalizer that the stored object lacks, so any that the patch adds is one that it had.
fn finalizer_restored<'a>(check: &mut Check<'a>, object: Json<'a>) {
    if !check.is_update() {
        return;
    }
    let owner = if check.case.review.field("subResource").is("finalize") { "spec" } else { "metadata" };
    let requested: Seen<_> = check.old.at(&[owner, "finalizers"]).items().map(Json::text).collect();
    for finalizer in check.each(object.at(&[owner, "finalizers"])) {
        check.require(requested.contains(&finalizer.text()), finalizer, "");
    }
}

fn root_under_non_root<'a>(check: &mut Check<'a>, object: Json<'a>) {
    if check.kind() == "PodTemplate" {
        return;
    }
    let [spec, requested] = [object, check.old].map(|object| check.case.pod_in(object).get("spec"));
    // The subresource discards every change but those to its own list.
    let is_ephemeral = check.case.review.field("subResource").is("ephemeralcontainers");
    let pod = if is_ephemeral { requested } else { spec }.get("securityContext");
    let lists: &[&str] = if is_ephemeral { &["ephemeralContainers"] } else { &["containers", "initContainers"] };
    let already = LazyCell::new(|| {
        let stuck = all_containers(requested).filter(|it| cannot_start(requested.get("securityContext"), *it));
        stuck.map(|container| container.get("name").text()).collect::<Seen<_>>()
    });
    for container in lists.iter().flat_map(|list| spec.get(list).items()) {
        if (container.touched() || pod.touched()) && cannot_start(pod, container) {
            check.require(already.contains(&container.get("name").text()), container, "securityContext");
        }
    }
}

/// `pod` is the pod's security context, whose fields the container's own replace one by one.
fn cannot_start(pod: Json<'_>, container: Json<'_>) -> bool {
    let own = container.get("securityContext");
    let effective = |field| if own.has(field) { own.get(field) } else { pod.get(field) };
    effective("runAsUser").int() == Some(0) && effective("runAsNonRoot").is_true()
}
