//! failopen as a Deployment of its own, which outlives the webhook's pods.

use serde_json::{Map, Value, json};

use super::container::{self, Blueprint};
use super::object::{self, Object, POD, at, containers, describe, list, set, text};
use super::ports::{self, Ports};
use super::record::{Record, Sidecar};
use super::route::{self, Route};
use super::{Plan, Result, certificate, hooks, network_policy, sidecar};

/// The record of the Deployment that an earlier run put in front of this Service.
pub(super) fn earlier<'p>(plan: &'p Plan<'_>, service: usize) -> Option<&'p Record> {
    let service = &plan.objects.get(service).filter(|service| service.kind == "Service")?.value;
    let mut records = plan.objects.iter().filter_map(|object| object.earlier.as_ref());
    records.find(|record| record.is_deployment() && record.generated_for == Some(identity(service)))
}

fn identity(service: &Value) -> String {
    format!("{}/{}", object::namespace(service), object::name(service))
}

pub(super) fn add(plan: &mut Plan<'_>, route: &Route) -> Result<()> {
    let service = plan.value(route.service).clone();
    let context = |problem: String| format!("{}: {problem}", describe(&service));
    let workload = route.targets.first().map_or(&service, |target| plan.value(target.workload)).clone();
    let webhook = route
        .targets
        .first()
        .and_then(|target| containers(&workload).find(|container| text(container, "/name") == target.container));
    let options = plan.options(earlier(plan, route.service), &workload, webhook.unwrap_or(&Value::Null));
    refuse_the_impossible(plan, route, options.native).map_err(context)?;

    let certificate = certificate::find(plan, &workload, webhook.unwrap_or(&Value::Null), &options)?;
    if certificate
        .volumes
        .iter()
        .any(|volume| ["secret", "projected", "configMap"].iter().all(|sort| volume.get(sort).is_none()))
    {
        return Err(context(
            "the certificate is in a volume that other pods cannot share: give --tls-secret NAME".to_owned(),
        ));
    }
    // Listening where the webhook does suits the same firewalls, and leaves only the selector to switch.
    let target_port = route::target_port(&service, route.port).unwrap_or_default();
    let webhook_port = route.targets.first().map(|target| target.port).or(object::port(&target_port, ""));
    let mut ports = Ports::default();
    let listen = ports.take(options.port.or(webhook_port), ports::LISTEN)?;
    let admin = ports.take(container::admin_port(&options)?, ports::ADMIN).map_err(context)?;
    let reaches = |hook: &&hooks::Hook| hook.entrances.contains(&(route.service, route.port));
    let hooks: Vec<_> = plan.hooks.iter().filter(reaches).cloned().collect();
    let remembered =
        earlier(plan, route.service).and_then(|record| record.sidecars.first()).filter(|_| hooks.is_empty());
    let ignore_paths = remembered.map_or_else(|| hooks::ignore_paths(&hooks), |sidecar| sidecar.ignore_paths.clone());
    let sidecar =
        Sidecar { name: "failopen".to_owned(), port: route.port, listen, admin, ignore_paths, ..Sidecar::default() };

    let stem = object::name(&service).chars().take(54).collect::<String>();
    let [name, backend] = ["failopen", "upstream"].map(|suffix| format!("{}-{suffix}", stem.trim_end_matches('-')));
    let namespace = Some(object::namespace(&service)).filter(|name| !name.is_empty()).unwrap_or("$(POD_NAMESPACE)");
    let labels = labels(&service, &name);
    let pod = pod_spec(at(&workload, POD), &labels);
    let blueprint = Blueprint {
        sidecar: &sidecar,
        options: &options,
        port_name: target_port.as_str().unwrap_or("failopen"),
        admin_name: "failopen-admin",
        upstream: vec![
            ("UPSTREAM", format!("https://{backend}.{namespace}.svc:{}", route.port)),
            ("UPSTREAM_SERVER_NAME", format!("{}.{namespace}.svc", object::name(&service))),
            ("UPSTREAM_CA", certificate.ca.clone().unwrap_or(certificate.cert.clone())),
        ],
        certificate: &certificate,
        hooks: &hooks,
        pod: &pod,
        webhook: &json!({"securityContext": webhook.map(|webhook| at(webhook, "/securityContext"))}),
        automounts_token: false,
    };
    let (container, volumes) = container::build(plan, blueprint).map_err(context)?;
    if certificate.ca.is_none() && !options.settings.contains_key("UPSTREAM_CA") {
        plan.note(format!(
            "warning: {name} trusts exactly the webhook's certificate, so calls can fail while a new one spreads; \
             if its Secret holds the CA, name that file with --set UPSTREAM_CA=PATH"
        ));
    }

    let backend_ports = json!([{"port": route.port, "protocol": "TCP", "targetPort": target_port}]);
    generate(
        plan,
        &service,
        ("v1", "Service", &backend),
        json!({"selector": at(&service, "/spec/selector"), "ports": backend_ports}),
    )?;
    let spec = json!({
        "replicas": 2,
        "selector": {"matchLabels": labels},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    });
    let deployment = generate(plan, &service, ("apps/v1", "Deployment", &name), spec)?;
    sidecar::install(deployment, container, volumes, &sidecar).map_err(context)?;
    deployment.record = Some(Record {
        generated_for: Some(identity(&service)),
        options: Some(options),
        sidecars: vec![sidecar],
        ..Record::default()
    });
    let deployment = deployment.value.clone();
    generate(
        plan,
        &service,
        ("policy/v1", "PodDisruptionBudget", &name),
        json!({"maxUnavailable": 1, "selector": {"matchLabels": labels}}),
    )?;
    plan.note(format!(
        "{}: two replicas, with a disruption budget, in front of the new Service {backend}",
        describe(&deployment)
    ));

    open_network(
        plan,
        &service,
        &workload,
        &deployment,
        (webhook_port.unwrap_or(listen), target_port.as_str()),
        listen,
    )?;
    take_over(plan, route, labels, (target_port.is_number() && target_port != listen).then_some(listen))
}

fn refuse_the_impossible(plan: &Plan<'_>, route: &Route, native: bool) -> Result<()> {
    let service = plan.value(route.service);
    let has_sidecar = route
        .targets
        .iter()
        .any(|target| plan.objects.get(target.workload).is_some_and(|object| object.earlier.is_some()));
    let problem = match () {
        () if native => "--native is for a sidecar, and not for --standalone",
        () if has_sidecar => "its pods have the sidecar: run uninject first",
        () if list(service, "/spec/ports").len() > 1 => {
            "--standalone would take its other ports away from the webhook: give them a Service of their own"
        }
        () if at(service, "/spec/selector").as_object().is_none_or(Map::is_empty) => "it has no selector",
        () => return Ok(()),
    };
    Err(problem.to_owned())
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

/// Where policies are in force, the webhook's callers may reach failopen, and failopen may reach the webhook.
fn open_network(
    plan: &mut Plan<'_>,
    service: &Value,
    workload: &Value,
    deployment: &Value,
    (port, port_name): (u16, Option<&str>),
    listen: u16,
) -> Result<()> {
    let selector = at(deployment, "/spec/selector");
    let mut ingress = Vec::new();
    for (index, policy) in network_policy::over(plan, workload) {
        for rule in list(&policy, "/spec/ingress").iter().filter(|rule| network_policy::admits(rule, port, port_name)) {
            ingress.push(network_policy::rule(list(rule, "/from"), listen));
            if !list(rule, "/from").is_empty() {
                network_policy::add(plan, index, network_policy::rule(&[json!({"podSelector": selector})], port))?;
            }
        }
    }
    let own = network_policy::over(plan, deployment);
    let limits_egress = own.iter().any(|(_, policy)| {
        list(policy, "/spec/policyTypes").contains(&json!("Egress")) || !list(policy, "/spec/egress").is_empty()
    });
    if ingress.is_empty() && !limits_egress {
        return Ok(());
    }
    let types: Vec<_> =
        [(!ingress.is_empty()).then_some("Ingress"), limits_egress.then_some("Egress")].into_iter().flatten().collect();
    let mut spec = json!({"podSelector": selector, "policyTypes": types, "ingress": ingress});
    let webhook = json!({"podSelector": {"matchLabels": at(service, "/spec/selector")}});
    let to_webhook = json!({"to": [webhook], "ports": [{"port": port, "protocol": "TCP"}]});
    let to_dns = json!({"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]});
    set(&mut spec, "egress", limits_egress.then(|| json!([to_webhook, to_dns])));
    generate(plan, service, ("networking.k8s.io/v1", "NetworkPolicy", object::name(deployment)), spec).map(drop)
}

/// Done in the same step, this could leave a Fail hook with no endpoints, rejecting failopen's own pods.
fn take_over(plan: &mut Plan<'_>, route: &Route, labels: Value, new_target: Option<u16>) -> Result<()> {
    let asked = plan.request.switch_service;
    let service = plan.object(route.service)?;
    let who = describe(&service.value);
    if !asked && service.earlier.as_ref().is_none_or(|record| record.selector.is_none()) {
        plan.note(format!(
            "{who}: not switched yet. Once failopen's pods are ready, run this again with --switch-service"
        ));
        return Ok(());
    }
    service.record().selector = Some(at(&service.value, "/spec/selector").clone());
    service.value.get_mut("spec").into_iter().for_each(|spec| set(spec, "selector", labels.clone()));
    new_target.into_iter().for_each(|port| sidecar::retarget(service, route.port, &port.into()));
    plan.note(format!("{who}: now selects failopen's pods"));
    Ok(())
}
