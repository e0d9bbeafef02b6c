//! What a policy cannot do safely, since it goes on acting after the chart that it was written for has changed.

use super::policy::BETA;
use crate::tools::inject::options::{Options, Request};
use crate::tools::inject::plan::Plan;
use crate::tools::inject::record::{Record, Sidecar};
use crate::tools::inject::refusal::{Change, Flag, Refusal, Result};
use crate::tools::manifest::Id;

const FORM: &str = "--output admission-policy";

/// What is wrong with the flags alone.
pub(in crate::tools::inject) fn check_request(request: &Request) -> Result<()> {
    if let Some(minor) = request.kube_minor.filter(|&minor| minor < BETA) {
        return Err(format!("{FORM} needs Kubernetes 1.{BETA} or later, and this is 1.{minor}").into());
    }
    if request.standalone {
        return Err(standalone("--standalone"));
    }
    check_options(&request.options)
}

/// What is wrong with the plan for one workload, or with a Deployment that an earlier run put in front of a Service.
pub(super) fn check_plan(plan: &Plan<'_>) -> Result<()> {
    for (&id, record) in plan.records.iter().filter(|(_, record)| !record.sidecars.is_empty()) {
        let who = plan.manifests.object(id).to_string();
        check_workload(plan, id, record).map_err(|it| it.about(&who).against(plan.manifests.services_of(id)))?;
    }
    Ok(())
}

fn check_workload(plan: &Plan<'_>, id: Id, record: &Record) -> Result<()> {
    if record.is_deployment() {
        return Err(standalone("this Deployment from --standalone"));
    }
    record.options.iter().try_for_each(check_options)?;
    let workload = plan.manifests.workload(id);
    if workload.pod().field("resources").is_some_and(|it| !it.is_null()) {
        return Err(format!("{FORM} cannot raise a pod's own resources, which the apiserver fills in first").into());
    }
    if workload.identifying_labels().as_object().is_none_or(|labels| labels.is_empty()) {
        return Err(format!("its pods have no label for {FORM} to find them by").into());
    }
    if let Some(obstacle) = plan.obstacles.get(&id) {
        return Err(format!("first {obstacle}, since a pod may restart at any time once a policy is there").into());
    }
    record.sidecars.iter().try_for_each(|sidecar| check_sidecar(plan, id, sidecar))
}

fn check_options(options: &Options) -> Result<()> {
    if options.has_policy("Ignore") {
        let reason = format!(
            "under {FORM}, the rule of --policy Ignore would go on opening a hook that an upgrade has turned to Fail. \
             With --cluster, failopen follows each hook's failurePolicy as it is"
        );
        return Err(Refusal::from(reason).cured_by([Change::remove("policy"), Change::add("cluster")]));
    }
    if let Some(name) = ["CLIENT_CA", "UPSTREAM"].into_iter().find(|name| options.setting(name).is_some()) {
        let reason = format!("under {FORM}, --set {name} could keep failopen from stepping aside after an upgrade");
        return Err(reason.into());
    }
    Ok(())
}

fn check_sidecar(plan: &Plan<'_>, workload: Id, sidecar: &Sidecar) -> Result<()> {
    if let Some(moved) = sidecar.moved.as_ref().filter(|moved| moved.added.is_some()) {
        let reason = format!(
            "under {FORM}, --keep-port cannot add {}: a later version that lacks it would not start",
            moved.setting
        );
        return Err(Refusal::from(reason).cured_by([Change::remove("keep-port")]));
    }
    let failopen = plan.manifests.workload(workload).pod().container(&sidecar.name);
    let is_pinned = failopen.is_some_and(|it| it.failopen_setting("TLS_CERT").is_some());
    let Some(secret) = sidecar.secrets.tls_secret.as_ref().filter(|_| is_pinned) else { return Ok(()) };
    let reason = format!(
        "under {FORM}, failopen would go on serving the named keys of the Secret {} after an upgrade has replaced it. \
         With the whole Secret, it follows the webhook",
        secret.name
    );
    let typed = plan.request.secrets.iter().find(|given| given.secrets.tls_secret.as_ref() == Some(secret));
    let cure = typed.into_iter().flat_map(|given| {
        let scope = given.service.as_ref().map(|service| format!("{service}=")).unwrap_or_default();
        [Change::Remove(Flag::clone(&given.flag)), Change::add_with("tls-secret", scope + &secret.name)]
    });
    Err(Refusal::from(reason).cured_by(cure))
}

fn standalone(what: &str) -> Refusal {
    let reason = format!("{FORM} adds a sidecar to pods, and cannot keep a Service pointed at {what}");
    Refusal::from(reason).cured_by([Change::remove("standalone")])
}
