//! Manifests in, manifests out. No network.
//!
//! `inject` first undoes what an earlier run did, and then plans afresh with that run's options under the new
//! ones. So a second run changes nothing, and a new option needs no code for updating.

mod certificate;
mod container;
mod hooks;
mod kustomize;
mod network_policy;
mod object;
mod options;
mod plan;
mod ports;
mod record;
mod route;
mod service;
mod sidecar;
mod standalone;
mod stream;
mod switch;

use crate::yaml::Document;
use object::describe;
pub(crate) use options::{Options, ServiceName, TlsSecret};
use plan::Plan;
use route::Route;

/// What cannot be done, and why.
type Result<T> = std::result::Result<T, String>;

#[derive(Default)]
pub(crate) struct Request {
    pub image: String,
    pub services: Vec<ServiceName>,
    pub options: Options,
    pub standalone: bool,
    pub switch_service: bool,
    pub as_component: bool,
}

pub(crate) struct Outcome {
    pub output: String,
    /// Lines for the operator.
    pub report: Vec<String>,
}

pub(crate) fn inject(text: &str, documents: &[Document], request: &Request) -> Result<Outcome> {
    let given = stream::objects(documents);
    let mut plan = Plan::new(request, &given)?;
    let routes = route::find(&mut plan)?;
    let mut workloads = routes.iter().flat_map(|route| &route.targets).map(|target| target.workload);
    plan.has_several = workloads.next().is_some_and(|first| workloads.any(|other| other != first));

    let (apart, beside): (Vec<Route>, Vec<Route>) =
        routes.into_iter().partition(|route| request.standalone || standalone::earlier(&plan, route.service).is_some());
    for route in &apart {
        standalone::add(&mut plan, route)?;
    }
    sidecar::add(&mut plan, &beside)?;
    standalone::refuse_to_drop_any(&plan, &given)?;

    let Plan { mut objects, mut report, .. } = plan;
    objects.iter_mut().try_for_each(record::write)?;
    if objects.iter().all(|object| object.record.is_none()) {
        let advice = "for a webhook that is validating, or registers itself, give --service NAME";
        report.push(format!("nothing to inject; {advice}"));
    }
    let output = if request.as_component {
        kustomize::component(&given, &objects)?
    } else {
        stream::write(text, documents, objects)
    };
    Ok(Outcome { output, report })
}

pub(crate) fn uninject(text: &str, documents: &[Document]) -> Result<Outcome> {
    let mut objects = stream::objects(documents);
    let [mut services, mut workloads, mut policies, mut generated]: [Vec<String>; 4] = Default::default();
    for object in &mut objects {
        let name = describe(&object.value);
        record::undo(object)?;
        match object.kind.as_str() {
            _ if object.earlier.is_none() => {}
            _ if object.value.is_null() => generated.push(name),
            "Service" => services.push(name),
            "NetworkPolicy" => policies.push(name),
            _ => workloads.push(name),
        }
    }
    let steps = [
        ("apply the Service first", services, "so that callers no longer depend on failopen"),
        ("apply", workloads, "and wait for the rollout"),
        ("apply the NetworkPolicy last", policies, "once no pod with failopen is left"),
        ("delete", generated, "which kubectl apply leaves in the cluster"),
    ];
    let mut report = Vec::new();
    for (action, names, why) in steps.into_iter().filter(|(_, names, _)| !names.is_empty()) {
        report.push(format!("{}. {action}: {}, {why}", report.len() + 1, names.join(", ")));
    }
    let heading =
        if report.is_empty() { "nothing here was injected" } else { "restored the originals; in this order:" };
    report.insert(0, heading.to_owned());
    Ok(Outcome { output: stream::write(text, documents, objects), report })
}
