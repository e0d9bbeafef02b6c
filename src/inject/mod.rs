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
mod ports;
mod record;
mod route;
mod sidecar;
mod standalone;
mod stream;

use serde_json::Value;

use crate::yaml::Document;
use hooks::Hook;
use object::{Object, describe};
pub(crate) use options::{Options, ServiceName, TlsSecret};
use record::Record;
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

/// The objects as they are being changed.
struct Plan<'r> {
    request: &'r Request,
    objects: Vec<Object>,
    hooks: Vec<Hook>,
    /// More than one workload is being injected.
    has_several: bool,
    report: Vec<String>,
}

pub(crate) fn inject(text: &str, documents: &[Document], request: &Request) -> Result<Outcome> {
    let given = stream::objects(documents);
    let mut objects = given.clone();
    objects.iter_mut().try_for_each(record::undo)?;
    let hooks = objects.iter().flat_map(|object| hooks::of(&object.value)).collect();
    let mut plan = Plan { request, objects, hooks, has_several: false, report: Vec::new() };
    plan.keep_what_is_out_of_reach(&given);
    route::resolve_hooks(&mut plan);

    let routes = route::find(&mut plan)?;
    let mut workloads = routes.iter().flat_map(|route| &route.targets).map(|target| target.workload);
    plan.has_several = workloads.next().is_some_and(|first| workloads.any(|other| other != first));
    let (apart, beside): (Vec<Route>, Vec<Route>) =
        routes.into_iter().partition(|route| request.standalone || standalone::earlier(&plan, route.service).is_some());
    apart.iter().try_for_each(|route| standalone::add(&mut plan, route))?;
    sidecar::add(&mut plan, &beside)?;
    if let Some(left) = plan
        .objects
        .iter()
        .find(|object| object.value.is_null() && object.earlier.as_ref().is_some_and(Record::is_deployment))
    {
        let name = given.iter().find(|object| object.place == left.place).map(|object| describe(&object.value));
        return Err(format!(
            "{} stands in front of a Service that is not in the input: give the whole manifest",
            name.unwrap_or_default()
        ));
    }

    let Plan { mut objects, mut report, .. } = plan;
    objects.iter_mut().try_for_each(record::write)?;
    if objects.iter().all(|object| object.record.is_none()) {
        report.push(
            "nothing to inject; for a webhook that is validating, or registers itself, give --service NAME".to_owned(),
        );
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
    let mut steps: [Vec<String>; 4] = Default::default();
    for object in &mut objects {
        let name = describe(&object.value);
        record::undo(object)?;
        let [services, workloads, policies, generated] = &mut steps;
        match object.kind.as_str() {
            _ if object.earlier.is_none() => {}
            _ if object.value == Value::Null => generated.push(name),
            "Service" => services.push(name),
            "NetworkPolicy" => policies.push(name),
            _ => workloads.push(name),
        }
    }
    let advice = [
        ("apply the Service first", "so that callers no longer depend on failopen"),
        ("apply", "and wait for the rollout"),
        ("apply the NetworkPolicy last", "once no pod with failopen is left"),
        ("delete", "which kubectl apply leaves in the cluster"),
    ];
    let steps = steps.iter().zip(advice).filter(|(names, _)| !names.is_empty()).enumerate();
    let mut report: Vec<_> = steps
        .map(|(index, (names, (action, why)))| format!("{}. {action}: {}, {why}", index + 1, names.join(", ")))
        .collect();
    report.insert(
        0,
        if report.is_empty() { "nothing here was injected" } else { "restored the originals; in this order:" }
            .to_owned(),
    );
    Ok(Outcome { output: stream::write(text, documents, objects), report })
}

impl Plan<'_> {
    fn value(&self, index: usize) -> &Value {
        self.objects.get(index).map_or(&Value::Null, |object| &object.value)
    }

    fn object(&mut self, index: usize) -> Result<&mut Object> {
        self.objects.get_mut(index).ok_or_else(|| "an object went missing".to_owned())
    }

    /// The objects of these kinds that may be in the same namespace as `near`, with their indices.
    fn beside<'p>(&'p self, near: &'p Value, kinds: &'p [&str]) -> impl Iterator<Item = (usize, &'p Value)> {
        let namespace = object::namespace(near);
        let is_it = move |object: &Object| {
            object.may_be_in(namespace) && kinds.contains(&&*object.kind) && !object.value.is_null()
        };
        self.objects
            .iter()
            .enumerate()
            .filter(move |(_, object)| is_it(object))
            .map(|(index, object)| (index, &object.value))
    }

    /// The options for one webhook. Among several, `--tls-secret` is for those that mount no certificate.
    fn options(&self, earlier: Option<&Record>, workload: &Value, container: &Value) -> Options {
        let mut asked = self.request.options.clone();
        if self.has_several && certificate::find(self, workload, container, &Options::default()).is_ok() {
            asked.tls_secret = None;
        }
        asked.over(earlier.and_then(|record| record.options.as_ref()))
    }

    fn note(&mut self, line: String) {
        if !self.report.contains(&line) {
            self.report.push(line);
        }
    }

    /// A Service or a NetworkPolicy whose workload is not in the input cannot be planned again, so it stays injected.
    fn keep_what_is_out_of_reach(&mut self, given: &[Object]) {
        for (index, original) in given.iter().enumerate() {
            let value = self.value(index);
            let reaches = match object::kind(value) {
                _ if *value == original.value => continue,
                "Service" => !route::workloads(self, value).is_empty() || standalone::earlier(self, index).is_some(),
                "NetworkPolicy" => {
                    self.beside(value, object::WORKLOADS).any(|(_, workload)| network_policy::selects(value, workload))
                }
                _ => true,
            };
            if let (false, Some(object)) = (reaches, self.objects.get_mut(index)) {
                object.clone_from(original);
            }
        }
    }
}
