//! Manifests in, manifests out. No network.
//!
//! `inject` first undoes what an earlier run did, and then plans afresh with that run's options under the new
//! ones. So a second run changes nothing, and a new option needs no code for updating.

mod certificate;
mod container;
mod coverage;
mod edit;
mod environment;
mod keep_port;
mod kustomize;
mod mesh;
mod network_policy;
mod options;
mod paths;
mod plan;
mod ports;
mod rbac;
mod record;
mod route;
mod shutdown;
mod sidecar;
mod standalone;
mod stream;
mod switch;
mod undo;
mod volumes;

use crate::manifest::{Kind, Manifests};
use crate::yaml::Document;
use options::Result;
pub(crate) use options::{Amounts, Options, Request, TlsSecret, object_name};
use plan::Plan;
use route::Route;

pub(crate) struct Outcome {
    pub output: String,
    /// Lines for the operator.
    pub report: Vec<String>,
}

pub(crate) fn inject(text: &str, documents: &[Document], request: &Request) -> Result<Outcome> {
    let mut plan = Plan::new(request, read(documents))?;
    let routes = route::find(&mut plan)?;
    let mut workloads = routes.iter().flat_map(|route| &route.targets).map(|target| target.workload);
    plan.has_several = workloads.next().is_some_and(|first| workloads.any(|other| other != first));

    let (apart, beside): (Vec<Route>, Vec<Route>) = routes
        .iter()
        .cloned()
        .partition(|route| request.standalone || plan.earlier_standalone(route.service_port.service).is_some());
    for route in &apart {
        standalone::add(&mut plan, route)?;
    }
    sidecar::add(&mut plan, &beside)?;
    standalone::refuse_to_drop_any(&plan)?;
    plan.write_records()?;

    let report = coverage::report(&plan, &routes)?;
    let output = if request.as_component {
        kustomize::component(&read(documents), &plan, &routes)?
    } else {
        stream::write(text, documents, &plan.manifests, |id| plan.has_changed(id))
    };
    Ok(Outcome { output, report })
}

pub(crate) fn uninject(text: &str, documents: &[Document]) -> Result<Outcome> {
    let mut manifests = read(documents);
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
    Ok(Outcome { output, report })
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
