//! The kinds that hold a pod template.

use super::difference::{Comparison, differences};
use super::update::has_pod_affinity;
use super::{claim, metadata, pod};
use crate::verdict::defaults::PROGRESS_DEADLINE_SECONDS;
use crate::verdict::json::Json;
use crate::verdict::names::is_dns_label;
use crate::verdict::rule::{Check, Rule, rule};

pub(super) const TEMPLATE: &[Rule] =
    &[rule("template-ephemeral", "a template may not have ephemeral containers", |check, spec| {
        check.require(spec.get("ephemeralContainers").is_empty(), spec, "ephemeralContainers");
    })];

/// Rules that are run on the workload's `spec`.
pub(super) const LONG_RUNNING: &[Rule] = &[
    rule("workload-count", "a count or a time may not be negative", counts),
    rule("workload-selector", "a workload needs a valid selector that is not empty", workload_selector),
    rule("selector-mismatch", "the template's labels must match the selector", selector_mismatch)
        .hint("Add to the template's labels, and do not replace them."),
    rule(
        "workload-restart-policy",
        "this kind's pods must restart Always, with no activeDeadlineSeconds",
        always_restarts,
    ),
    rule("workload-strategy", "a strategy needs a known type and, only if it rolls, counts or percentages", strategy),
    rule("workload-immutable", "this field of a workload cannot be updated", immutable).on_update(),
];

/// Rules that are run on a Job's `spec`, or that of a CronJob's `jobTemplate`.
pub(super) const JOB: &[Rule] = &[
    rule("job-count", "a count or a time may not be negative", |check, spec| {
        for field in ["parallelism", "completions", "backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished"]
        {
            check.within(spec, field, 0..);
        }
    }),
    rule("job-restart-policy", "a Job's pods must restart OnFailure or Never", |check, spec| {
        check.one_of(spec.at(&["template", "spec"]), "restartPolicy", &["OnFailure", "Never"]);
    }),
    rule("job-policy", "completionMode and podReplacementPolicy must be known ones", |check, spec| {
        check.open_enum(spec, "completionMode", &["NonIndexed", "Indexed"]);
        check.open_enum(spec, "podReplacementPolicy", &["Failed", "TerminatingOrFailed"]);
    }),
    rule("job-labels", "a Job's template must keep the labels that tie its pods to it", job_labels)
        .hint("Add to the template's labels, and do not replace them."),
    rule("job-immutable", "a Job's selector and template cannot be updated", job_immutable).on_update(),
];

pub(super) const CRON_JOB: &[Rule] = &[rule(
    "cron-job",
    "a CronJob needs a schedule, a known concurrencyPolicy, and limits that are not negative",
    cron_job,
)];

pub(super) fn check<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let spec = object.get("spec");
    match (&*check.case.gvk.group, check.kind()) {
        ("apps", "Deployment" | "ReplicaSet" | "DaemonSet" | "StatefulSet") | ("", "ReplicationController") => {
            check.run(LONG_RUNNING, spec);
            template(check, object, &["spec", "template"]);
        }
        ("batch", "Job") => {
            check.run(JOB, spec);
            template(check, object, &["spec", "template"]);
        }
        ("batch", "CronJob") => {
            check.run(CRON_JOB, spec);
            check.run(JOB, spec.at(&["jobTemplate", "spec"]));
            template(check, object, &["spec", "jobTemplate", "spec", "template"]);
        }
        ("", "PodTemplate") => template(check, object, &["template"]),
        _ => {}
    }
}

fn template<'a>(check: &mut Check<'a>, object: Json<'a>, path: &[&str]) {
    let template = object.at(path);
    if !template.exists() {
        let nearest = (0..path.len())
            .rev()
            .filter_map(|depth| path.get(..depth))
            .map(|path| object.at(path))
            .find(|value| value.exists());
        return check.flag(&pod::NO_CONTAINERS, nearest.unwrap_or(object), "");
    }
    check.run(metadata::LABELS, template.get("metadata"));
    let is_stateful_set = check.kind() == "StatefulSet";
    // Before 1.34 the apiserver stores a StatefulSet whatever its pod spec. On an update it still skips the pod spec if
    // the stored one is invalid, and we cannot tell that it is not.
    if is_stateful_set && (check.is_update() || !check.case.is_from_1_34()) {
        return;
    }
    let claims = if is_stateful_set { object.at(&["spec", "volumeClaimTemplates"]) } else { Json::ABSENT };
    check.each(claims).for_each(|claim| check.run(claim::RULES, claim));
    pod::check_spec(check, template, claims);
    check.run(TEMPLATE, template.get("spec"));
}

fn counts<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    check.within(spec, "minReadySeconds", 0..);
    if check.kind() != "DaemonSet" {
        check.within(spec, "replicas", 0..);
    }
    if matches!(check.kind(), "Deployment" | "DaemonSet") {
        check.within(spec, "revisionHistoryLimit", 0..);
    }
    if check.kind() == "Deployment" {
        let ready = spec.get("minReadySeconds").int().unwrap_or(0);
        check.require(
            spec.get("progressDeadlineSeconds").int().unwrap_or(PROGRESS_DEADLINE_SECONDS) > ready,
            spec,
            "progressDeadlineSeconds",
        );
    }
}

fn workload_selector<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let selector = spec.get("selector");
    if check.kind() != "ReplicationController" {
        let empty = selector.get("matchLabels").is_empty() && selector.get("matchExpressions").is_empty();
        check.require(!empty, spec, "selector");
        metadata::label_selector(check, selector);
    }
}

fn selector_mismatch<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let (selector, labels) = (spec.get("selector"), spec.at(&["template", "metadata", "labels"]));
    let matches = if check.kind() == "ReplicationController" { metadata::has_labels } else { metadata::selects };
    check.require(matches(selector, labels), spec, "template");
}

fn always_restarts<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let pod = spec.at(&["template", "spec"]);
    check.one_of(pod, "restartPolicy", &["", "Always"]);
    check.forbid(pod, "activeDeadlineSeconds");
}

/// A StatefulSet's strategies are still being added to.
fn strategy<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    match check.kind() {
        "Deployment" => {
            let strategy = spec.get("strategy");
            check.one_of(strategy, "type", &["", "RollingUpdate", "Recreate"]);
            check.require(
                !strategy.get("type").is("Recreate") || !strategy.has("rollingUpdate"),
                strategy,
                "rollingUpdate",
            );
            pace(check, strategy.get("rollingUpdate"));
        }
        "DaemonSet" => {
            let strategy = spec.get("updateStrategy");
            check.one_of(strategy, "type", &["", "RollingUpdate", "OnDelete"]);
            if !strategy.get("type").is("OnDelete") {
                let rolling = strategy.get("rollingUpdate");
                pace(check, rolling);
                let count = |field, default| if rolling.has(field) { rolling.get(field).int() } else { Some(default) };
                let both = count("maxSurge", 0).zip(count("maxUnavailable", 1));
                check.require(both.is_none_or(|(surge, down)| (surge == 0) != (down == 0)), rolling, "maxSurge");
            }
        }
        "StatefulSet" => stateful_set_policies(check, spec),
        _ => {}
    }
}

fn stateful_set_policies<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    check.one_of(spec, "podManagementPolicy", &["", "OrderedReady", "Parallel"]);
    check.open_enum(spec.get("updateStrategy"), "type", &["RollingUpdate", "OnDelete"]);
    check.within(spec.at(&["updateStrategy", "rollingUpdate"]), "partition", 0..);
    for field in ["whenDeleted", "whenScaled"] {
        check.open_enum(spec.get("persistentVolumeClaimRetentionPolicy"), field, &["Retain", "Delete"]);
    }
    if !check.is_update() && check.case.is_from_1_34() {
        check.optional_text(spec, "serviceName", is_dns_label);
    }
}

fn pace<'a>(check: &mut Check<'a>, rolling: Json<'a>) {
    let is_percentage = |text: &str| {
        text.strip_suffix('%')
            .is_some_and(|digits| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
    };
    for field in ["maxSurge", "maxUnavailable"] {
        let amount = rolling.get(field);
        check.require(
            !amount.exists() || matches!(amount.int(), Some(0..)) || is_percentage(&amount.text()),
            rolling,
            field,
        );
    }
}

fn immutable<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let frozen: &[&str] = match check.kind() {
        "ReplicationController" => &[],
        "StatefulSet" => &["selector", "serviceName", "podManagementPolicy", "volumeClaimTemplates"],
        _ => &["selector"],
    };
    let exempt = |owner: &str, field: &str| match (owner, field) {
        // Kubernetes is working towards letting a claim template be resized and relabelled.
        ("PersistentVolumeClaimSpec", field) => field == "resources",
        ("PersistentVolumeClaim", field) => !matches!(field, "metadata" | "spec"),
        ("ObjectMeta", field) => field != "name",
        _ => owner.ends_with("Spec") && !frozen.contains(&field),
    };
    differences(check, &Comparison { exempt: &exempt, of_pod: false, counts_gated: false }, spec);
}

/// On a create, the apiserver generates the selector and these labels after admission.
fn job_labels<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let is_manual = spec.get("manualSelector").is_true();
    let [labels, stored] = [spec, check.old.get("spec")].map(|spec| spec.at(&["template", "metadata", "labels"]));
    if check.kind() == "Job" && (is_manual || stored.exists()) {
        let keeps = |key: &&str| !stored.has(key) || labels.get(key).text() == stored.get(key).text();
        let keeps_generated = is_manual || ["job-name", "controller-uid"].iter().all(keeps);
        check.require(keeps_generated && metadata::selects(spec.get("selector"), labels), spec, "template");
    }
}

/// A suspended Job may still be told where and with what to run. When exactly has been widening.
fn job_immutable<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    if check.kind() != "Job" {
        return;
    }
    let old = check.old.get("spec");
    let suspended = old.get("suspend").is_true();
    let exempt = |owner: &str, field: &str| match (owner, field) {
        // With parallelism unset too, completions is defaulted. An indexed Job may be resized.
        ("JobSpec", "completions") => spec.get("completionMode").is("Indexed") || !spec.has("parallelism"),
        ("JobSpec", field) => !matches!(field, "selector" | "template" | "completionMode"),
        ("PodSpec", "affinity") => {
            suspended && ![spec, old].into_iter().any(|it| has_pod_affinity(it.at(&["template", "spec"])))
        }
        ("ObjectMeta", "labels" | "annotations")
        | ("Affinity", "nodeAffinity")
        | ("PodSpec", "nodeSelector" | "tolerations" | "schedulingGates" | "resources")
        | ("Container", "resources") => suspended,
        _ => false,
    };
    differences(check, &Comparison { exempt: &exempt, of_pod: false, counts_gated: false }, spec);
}

fn cron_job<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    check.text(spec, "schedule", |schedule| schedule.contains(['@', '=']) || schedule.split_whitespace().count() == 5);
    check.one_of(spec, "concurrencyPolicy", &["", "Allow", "Forbid", "Replace"]);
    for field in ["startingDeadlineSeconds", "successfulJobsHistoryLimit", "failedJobsHistoryLimit"] {
        check.within(spec, field, 0..);
    }
}
