//! failopen as a Deployment of its own, which outlives the webhook's pods.

use serde_json::{Map, Value, json};

use super::certificate::{self, Certificate};
use super::container::{self, Blueprint, OWN_NAMESPACE};
use super::hooks::{self, Hook};
use super::network_policy::{self, Front, PodPort};
use super::object::{self, Object, POD, at, describe, list, set};
use super::ports::{self, Ports};
use super::record::{Record, Sidecar};
use super::route::Route;
use super::{Options, Plan, Result, service, switch};

/// The record of the Deployment that an earlier run put in front of this Service.
pub(super) fn earlier<'p>(plan: &'p Plan<'_>, service: usize) -> Option<&'p Record> {
    let service = &plan.objects.get(service).filter(|service| service.kind == "Service")?.value;
    let mut records = plan.objects.iter().filter_map(|object| object.earlier.as_ref());
    records.find(|record| record.is_deployment() && record.generated_for == Some(identity(service)))
}

fn identity(service: &Value) -> String {
    format!("{}/{}", object::namespace(service), object::name(service))
}

/// The webhook that is to get a Deployment in front of it.
struct Backend {
    service: Value,
    /// With no workload in the input, the Service, which lends its namespace; and null.
    workload: Value,
    container: Value,
    target_port: Value,
    /// The number behind `target_port`, if it is known.
    port: Option<u16>,
}

impl Backend {
    fn of(plan: &Plan<'_>, route: &Route) -> Self {
        let (service, target) = (plan.value(route.service), route.targets.first());
        let workload = target.map_or(service, |target| plan.value(target.workload));
        let container = target.and_then(|target| object::container(workload, &target.container));
        let target_port = service::target_port(service, route.port).unwrap_or_default();
        Self {
            service: service.clone(),
            workload: workload.clone(),
            container: container.cloned().unwrap_or_default(),
            port: target.map(|target| target.port).or(object::port(&target_port, "")),
            target_port,
        }
    }

    /// A name for a new object, of 63 characters at most.
    fn name_with(&self, suffix: &str) -> String {
        let stem: String = object::name(&self.service).chars().take(54).collect();
        format!("{}-{suffix}", stem.trim_end_matches('-'))
    }

    fn context(&self, problem: &str) -> String {
        format!("{}: {problem}", describe(&self.service))
    }
}

pub(super) fn add(plan: &mut Plan<'_>, route: &Route) -> Result<()> {
    let backend = Backend::of(plan, route);
    let Backend { service, workload, target_port, .. } = &backend;
    let (name, upstream) = (backend.name_with("failopen"), backend.name_with("upstream"));
    let options = plan.options(earlier(plan, route.service), workload, &backend.container);
    refuse_the_impossible(plan, route, &options).map_err(|problem| backend.context(problem))?;
    let certificate = certificate::find(plan, workload, &backend.container, &options)?;
    if !certificate.volumes.iter().all(certificate::is_from_the_kubelet) {
        return Err(
            backend.context("the certificate is in a volume that other pods cannot share: give --tls-secret NAME")
        );
    }

    let ports = json!([{"port": route.port, "protocol": "TCP", "targetPort": target_port}]);
    let spec = json!({"selector": at(service, "/spec/selector"), "ports": ports});
    generate(plan, service, ("v1", "Service", &upstream), spec)?;
    let (deployment, listen) = add_deployment(plan, route, &backend, options, &certificate)?;
    let spec = json!({"maxUnavailable": 1, "selector": at(&deployment, "/spec/selector")});
    generate(plan, service, ("policy/v1", "PodDisruptionBudget", &name), spec)?;
    let who = describe(&deployment);
    plan.note(format!("{who}: two replicas, with a disruption budget, in front of the new Service {upstream}"));

    let port = PodPort { number: backend.port.unwrap_or(listen), name: target_port.as_str() };
    let front = Front { deployment: &deployment, listen, service, workload, port };
    if let Some(spec) = network_policy::open_for(plan, &front)? {
        generate(plan, service, ("networking.k8s.io/v1", "NetworkPolicy", &name), spec)?;
    }
    let new_target = (target_port.is_number() && *target_port != listen).then_some(listen);
    switch::to_standalone(plan, route, labels(service, &name), new_target)
}

/// Returns the Deployment, and the port that it listens on.
fn add_deployment(
    plan: &mut Plan<'_>,
    route: &Route,
    backend: &Backend,
    options: Options,
    certificate: &Certificate,
) -> Result<(Value, u16)> {
    let (service, name) = (&backend.service, backend.name_with("failopen"));
    let context = |problem: String| backend.context(&problem);
    // Listening where the webhook does suits the same firewalls, and leaves only the selector to switch.
    let mut ports = Ports::default();
    let listen = ports.take(options.port.or(backend.port), ports::LISTEN)?;
    let admin = ports.take(container::admin_port(&options)?, ports::ADMIN).map_err(context)?;
    let hooks: Vec<Hook> =
        plan.hooks.iter().filter(|hook| hook.entrances.contains(&route.entrance())).cloned().collect();
    let ignore_paths =
        hooks::ignore_paths(&hooks, earlier(plan, route.service).and_then(|record| record.sidecars.first()));
    let sidecar =
        Sidecar { name: "failopen".to_owned(), port: route.port, listen, admin, ignore_paths, ..Sidecar::default() };

    let namespace = Some(object::namespace(service)).filter(|name| !name.is_empty()).unwrap_or(OWN_NAMESPACE);
    let labels = labels(service, &name);
    let pod = pod_spec(at(&backend.workload, POD), &labels);
    let blueprint = Blueprint {
        sidecar: &sidecar,
        options: &options,
        port_name: backend.target_port.as_str().unwrap_or("failopen"),
        admin_name: "failopen-admin",
        upstream: vec![
            ("UPSTREAM", format!("https://{}.{namespace}.svc:{}", backend.name_with("upstream"), route.port)),
            ("UPSTREAM_SERVER_NAME", format!("{}.{namespace}.svc", object::name(service))),
            ("UPSTREAM_CA", certificate.ca.clone().unwrap_or(certificate.cert.clone())),
        ],
        certificate,
        hooks: &hooks,
        pod: &pod,
        webhook: &json!({"securityContext": at(&backend.container, "/securityContext")}),
        automounts_token: false,
    };
    let (container, volumes) = container::build(plan, &blueprint).map_err(context)?;
    if certificate.ca.is_none() && !options.settings.contains_key("UPSTREAM_CA") {
        plan.note(format!(
            "warning: {name} trusts exactly the webhook's certificate, so calls can fail while a new one spreads; \
             if its Secret holds the CA, name that file with --set UPSTREAM_CA=PATH"
        ));
    }
    let spec = json!({
        "replicas": 2,
        "selector": {"matchLabels": labels},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    });
    let deployment = generate(plan, service, ("apps/v1", "Deployment", &name), spec)?;
    container::install(deployment, container, volumes, &sidecar).map_err(context)?;
    let (generated_for, options) = (Some(identity(service)), Some(options));
    deployment.record = Some(Record { generated_for, options, sidecars: vec![sidecar], ..Record::default() });
    Ok((deployment.value.clone(), listen))
}

/// An earlier run's Deployment is undone like all else, and must have been made again.
pub(super) fn refuse_to_drop_any(plan: &Plan<'_>, given: &[Object]) -> Result<()> {
    let is_dropped = |now: &Object| now.value.is_null() && now.earlier.as_ref().is_some_and(Record::is_deployment);
    let Some((_, dropped)) = plan.objects.iter().zip(given).find(|(now, _)| is_dropped(now)) else { return Ok(()) };
    let who = describe(&dropped.value);
    Err(format!("{who} stands in front of a Service that is not in the input: give the whole manifest"))
}

fn refuse_the_impossible(plan: &Plan<'_>, route: &Route, options: &Options) -> std::result::Result<(), &'static str> {
    let service = plan.value(route.service);
    if options.native {
        return Err("--native is for a sidecar, and not for --standalone");
    }
    if route.targets.iter().any(|target| plan.earlier(target.workload).is_some()) {
        return Err("its pods have the sidecar: run uninject first");
    }
    if list(service, "/spec/ports").len() > 1 {
        return Err("--standalone would take its other ports away from the webhook: give them a Service of their own");
    }
    if at(service, "/spec/selector").as_object().is_none_or(Map::is_empty) {
        return Err("it has no selector");
    }
    Ok(())
}

/// The Service's own keys with new values. `kubectl apply` merges a selector, so an old key would otherwise stay.
fn labels(service: &Value, name: &str) -> Value {
    at(service, "/spec/selector").as_object().into_iter().flat_map(Map::keys).map(|key| (key.clone(), name)).collect()
}

fn pod_spec(webhook_pod: &Value, labels: &Value) -> Value {
    let spread = json!([{
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }]);
    let mut pod = json!({
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "topologySpreadConstraints": spread,
    });
    for field in ["imagePullSecrets", "priorityClassName", "tolerations", "nodeSelector"] {
        set(&mut pod, field, webhook_pod.get(field).cloned());
    }
    // The key may be readable only through this group.
    let group = at(webhook_pod, "/securityContext/fsGroup").as_u64();
    set(&mut pod, "securityContext", group.map(|group| json!({"fsGroup": group})));
    pod
}

/// Adds an object, in the place that it had if an earlier run made it too.
fn generate<'p>(
    plan: &'p mut Plan<'_>,
    service: &Value,
    (api_version, kind, name): (&str, &str, &str),
    spec: Value,
) -> Result<&'p mut Object> {
    let mut metadata = json!({"name": name, "labels": {"app.kubernetes.io/name": "failopen"}});
    set(&mut metadata, "namespace", at(service, "/metadata/namespace").clone());
    let value = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
    if plan.beside(service, &[kind]).any(|(_, other)| object::name(other) == name) {
        return Err(format!("{} is in the input already", describe(&value)));
    }
    let record = Record { generated_for: Some(identity(service)), ..Record::default() };
    let vacant = |object: &Object| {
        object.value.is_null()
            && object.kind == kind
            && object.earlier.as_ref().is_some_and(|earlier| earlier.generated_for == record.generated_for)
    };
    let index = plan.objects.iter().position(vacant).unwrap_or(plan.objects.len());
    if index == plan.objects.len() {
        plan.objects.push(Object::new(Value::Null, None));
    }
    let object = plan.object(index)?;
    *object =
        Object { earlier: object.earlier.take(), record: Some(record), ..Object::new(value, object.place.take()) };
    Ok(object)
}
