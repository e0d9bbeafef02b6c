//! Manifests in, manifests out. No network.
//!
//! `inject` first undoes what an earlier run did, and then plans afresh with that run's options under the new
//! ones. So a second run changes nothing, and a new option needs no code for updating.

mod admission_policy;
mod certificate;
mod container;
mod coverage;
mod edit;
mod environment;
mod installed;
mod keep_port;
mod kustomize;
mod layout;
mod mesh;
mod network_policy;
mod options;
mod paths;
mod plan;
mod pod_resources;
mod ports;
mod rbac;
mod record;
mod refusal;
mod report;
mod resources;
mod route;
mod secrets;
mod shutdown;
mod sidecar;
mod signs;
mod site;
mod standalone;
mod stream;
mod suggest;
mod switch;
mod take_back;
mod undo;
mod volumes;

use std::collections::BTreeMap;

use crate::policy::yaml::Document;
use crate::tools::manifest::{Id, Kind, Manifests};
pub(crate) use admission_policy::{FEATURE_FLAGS, Pipeline, Steps, api_version as policy_api_version};
use coverage::Assessment;
pub(crate) use coverage::SecondStep;
pub(crate) use options::{Amounts, Form, Options, Request};
pub(crate) use paths::margin_paths;
use plan::Plan;
pub(crate) use record::generated_for;
use refusal::Result;
pub(crate) use refusal::{Change, Flag, Refusal};
pub(crate) use report::{Condition, Cover, Report};
use route::Route;
pub(crate) use secrets::{GivenSecret, object_name};
pub(crate) use signs::conditions;
pub(crate) use take_back::reversible_flags;

pub(crate) struct Injected {
    pub output: String,
    pub report: Report,
    /// What `--strict` refuses: a mutating webhook is skipped, or there is nothing to cover.
    pub gap: Option<Refusal>,
    pub pending: Option<SecondStep>,
    pub steps: Steps,
}

pub(crate) struct Restored {
    pub output: String,
    /// Lines for the operator.
    pub report: Vec<String>,
}

/// A cluster has many webhooks, so there one that cannot be covered is skipped, unless it was asked for by name.
pub(crate) fn inject(text: &str, documents: &[Document], request: &Request) -> Result<Injected> {
    if request.form == Form::AdmissionPolicy {
        admission_policy::check_request(request)?;
    }
    let mut refused = BTreeMap::new();
    loop {
        let refusal = match inject_all_but(&refused, text, documents, request) {
            Ok(injected) => return Ok(injected),
            Err(refusal) => refusal,
        };
        let is_new = refusal.services.iter().any(|service| !refused.contains_key(service));
        if !(request.is_live && request.services.is_empty() && is_new) {
            return Err(refusal);
        }
        refused.extend(refusal.services.iter().map(|&service| (service, refusal.clone())));
    }
}

fn inject_all_but(
    refused: &BTreeMap<Id, Refusal>,
    text: &str,
    documents: &[Document],
    request: &Request,
) -> Result<Injected> {
    let mut plan = Plan::new(request, read(documents), refused)?;
    take_back::apply(&mut plan)?;
    let routes = route::find(&mut plan)?;
    if routes.is_empty() && !refused.is_empty() {
        return Err(Refusal::of_all(refused.values()));
    }
    certificate::assign_unscoped(&mut plan, &routes)?;

    let (apart, beside): (Vec<Route>, Vec<Route>) = routes
        .iter()
        .cloned()
        .partition(|route| request.standalone || plan.earlier_standalone(route.service_port.service).is_some());
    for route in &apart {
        standalone::add(&mut plan, route)?;
    }
    sidecar::add(&mut plan, &beside, apart.is_empty())?;
    standalone::refuse_to_drop_any(&plan)?;
    plan.write_records()?;
    plan.warn_of_leftovers();

    let Assessment { services, gap, pending } = coverage::assess(&mut plan, &routes);
    let (output, steps) = match request.form {
        Form::AdmissionPolicy => {
            admission_policy::note_needs(request, &mut plan.notes);
            admission_policy::render(&plan, &routes).map(|(objects, steps)| (stream::write_new(objects), steps))?
        }
        Form::Kustomize => (kustomize::component(&read(documents), &plan, &routes)?, Steps::default()),
        Form::Yaml if request.is_live => {
            let changed = plan.manifests.ids().filter(|&id| plan.has_changed(id));
            (stream::write_new(changed.map(|id| plan.manifests.object(id).0.clone())), Steps::default())
        }
        Form::Yaml => (stream::write(text, documents, &plan.manifests, |id| plan.has_changed(id)), Steps::default()),
    };
    Ok(Injected { output, report: Report { services, notes: plan.notes }, gap, pending, steps })
}

pub(crate) fn uninject(text: &str, documents: &[Document]) -> Result<Restored> {
    let mut manifests = read(documents);
    undo::forget_stale_targets(&mut manifests)?;
    let [mut services, mut workloads, mut policies, mut generated, mut unapplied]: [Vec<String>; 5] =
        Default::default();
    let mut undone = Vec::new();
    for id in manifests.ids() {
        let (name, resists_apply) = (manifests.object(id).to_string(), stream::resists_apply(manifests.object(id)));
        let Some(record) = undo::undo(&mut manifests, id)? else { continue };
        undone.push(id);
        unapplied.extend((resists_apply && record.generated_for.is_none()).then(|| name.clone()));
        match manifests.kind(id) {
            _ if record.generated_for.is_some() => generated.push(name),
            Some(Kind::Service) => services.push(name),
            Some(Kind::NetworkPolicy) => policies.push(name),
            _ => workloads.push(name),
        }
    }
    let steps = [
        ("apply the Service first", services, "so that callers no longer depend on failopen"),
        ("apply", workloads, "and wait for the rollout"),
        ("apply the NetworkPolicy last", policies, "once no pod with failopen is left"),
        ("delete", generated, "which kubectl apply leaves in the cluster"),
    ];
    let heading =
        if undone.is_empty() { "nothing here was injected" } else { "restored the originals; in this order:" };
    let mut report = vec![heading.to_owned()];
    for (action, names, why) in steps.into_iter().filter(|(_, names, _)| !names.is_empty()) {
        report.push(format!("{}. {action}: {}, {why}", report.len(), names.join(", ")));
    }
    if !unapplied.is_empty() {
        report.push(format!(
            "warning: use kubectl replace -f - for {}: kubectl apply removes only what it added itself, \
             and would leave failopen in place",
            unapplied.join(", ")
        ));
    }
    let output = stream::write(text, documents, &manifests, |id| undone.binary_search(&id).is_ok());
    Ok(Restored { output, report })
}

/// Gives each workload the labels that `--workload` said its pods give themselves.
pub(crate) fn assume_recorded_labels(manifests: &mut Manifests) -> Result<()> {
    for id in manifests.within("", Kind::Workload) {
        if let Some(record) =
            record::Record::read(manifests.object(id))?.filter(|record| !record.runtime_labels.is_empty())
        {
            manifests.assume_labels(id, record.runtime_labels);
        }
    }
    Ok(())
}

fn read(documents: &[Document]) -> Manifests {
    Manifests::read(documents.iter().map(|document| &document.value))
}
