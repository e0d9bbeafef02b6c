//! failopen as a Deployment of its own, which outlives the webhook's pods.

use serde_json::{Map, Value, json};

use super::certificate::{self, Certificate, WebhookServer};
use super::container::{self, Blueprint};
use super::environment::{self, OWN_NAMESPACE};
use super::network_policy::{self, StandalonePods};
use super::options::Options;
use super::plan::Plan;
use super::ports::{self, Ports};
use super::record::{Record, Sidecar, identity};
use super::refusal::{Change, Refusal, Result};
use super::route::Route;
use super::{paths, rbac, switch};
use crate::tools::manifest::value::set;
use crate::tools::manifest::{Container, Hook, Id, Object, Pod, PodPort, PortRef, Service, Workload};

/// The webhook that is to get a Deployment in front of it.
struct Backend<'b> {
    route: &'b Route,
    service: Service<'b>,
    /// With no workload in the input, this is the Service, which lends its namespace; and the next two are null.
    workload: Id,
    pod: Pod<'b>,
    container: Container<'b>,
    target_port: PortRef<'b>,
    /// The number behind `target_port`, if it is known.
    port: Option<u16>,
}

impl Backend<'_> {
    /// A name for a new object, of 63 characters at most.
    fn name_with(&self, suffix: &str) -> String {
        let stem: String = Object(self.service.0).name().chars().take(54).collect();
        format!("{}-{suffix}", stem.trim_end_matches('-'))
    }

    /// The Service's own keys with new values. `kubectl apply` merges a selector, so an old key would otherwise stay.
    fn labels(&self) -> Value {
        let keys = self.service.labels().as_object().into_iter().flat_map(Map::keys);
        keys.map(|key| (key.clone(), self.name_with("failopen"))).collect()
    }
}

pub(super) fn add(plan: &mut Plan<'_>, route: &Route) -> Result<()> {
    let target = route.targets.first();
    let workload = target.map_or(route.service_port.service, |target| target.workload);
    let [service, owner] = [route.service_port.service, workload].map(|id| plan.manifests.object(id).0.clone());
    let (pod, who) = (Workload(&owner).pod(), Object(&service).to_string());
    let target_port = Service(&service).target_port(route.service_port.port).ok_or("a port went missing")?;
    let backend = Backend {
        route,
        service: Service(&service),
        workload,
        pod,
        container: target.and_then(|target| pod.container(&target.container)).unwrap_or(Container(&Value::Null)),
        target_port,
        port: target.map(|target| target.port).or(target_port.number()),
    };
    add_front(plan, &backend).map_err(|refusal| refusal.about(&who).against([route.service_port.service]))
}

fn add_front(plan: &mut Plan<'_>, backend: &Backend<'_>) -> Result<()> {
    let Backend { route, service, workload, target_port, .. } = *backend;
    let (name, upstream, labels) = (backend.name_with("failopen"), backend.name_with("upstream"), backend.labels());
    let earlier = plan.earlier_standalone(route.service_port.service);
    let options = plan.options_over(earlier);
    refuse_the_impossible(plan, backend, &options)?;
    let secrets = earlier.and_then(|it| it.sidecars.first()).map(|it| it.secrets.clone()).unwrap_or_default();
    let webhook = WebhookServer::new(&plan.manifests, route.targets.first(), vec![route.service_port]);
    let certificate = certificate::find(plan, &webhook.ok_or("a Service went missing")?, &options, &secrets, true)?;
    let reads_cluster = options.uses_cluster() || options.setting("KUBECONFIG").is_some();

    let ports = json!([{"port": route.service_port.port, "protocol": "TCP", "targetPort": Value::from(target_port)}]);
    generate(plan, service, ("v1", "Service", &upstream), json!({"selector": service.labels(), "ports": ports}))?;
    let (deployment, listen) = add_deployment(plan, backend, options, &certificate)?;
    let spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": labels}});
    generate(plan, service, ("policy/v1", "PodDisruptionBudget", &name), spec)?;
    let layout = format!("two replicas, with a disruption budget, in front of the new Service {upstream}");
    plan.notes.add(plan.manifests.object(deployment), layout);

    let port = PodPort { number: backend.port.unwrap_or(listen), name: target_port.name() };
    let pods = StandalonePods { deployment, labels: &labels, listen, service, workload, port, reads_cluster };
    if let Some(spec) = network_policy::open_for(plan, &pods)? {
        generate(plan, service, ("networking.k8s.io/v1", "NetworkPolicy", &name), spec)?;
    }
    let new_target = target_port.number().is_some_and(|number| number != listen).then_some(listen);
    switch::to_standalone(plan, route.service_port, labels, new_target)
}

/// Returns the Deployment, and the port that it listens on.
fn add_deployment(
    plan: &mut Plan<'_>,
    backend: &Backend<'_>,
    options: Options,
    certificate: &Certificate,
) -> Result<(Id, u16)> {
    let Backend { route, service, .. } = *backend;
    let (name, labels, on_host) = (backend.name_with("failopen"), backend.labels(), backend.pod.is_on_host_network());
    let earlier = plan.earlier_standalone(route.service_port.service).and_then(|record| record.sidecars.first());
    let running = earlier.filter(|sidecar| !sidecar.needs_new_ports).map(|sidecar| sidecar.listen);
    // Listening where the webhook does suits the same firewalls, and leaves only the selector to switch. But on the
    // host's network, the two may share a node.
    let mut ports = if on_host { Ports::of(&plan.manifests, backend.workload) } else { Ports::default() };
    let listen =
        ports.take(options.port.or(running.or(backend.port).filter(|_| !on_host)), running.unwrap_or(ports::LISTEN));
    let listen = listen.map_err(|refusal| refusal.cured_by(options.undo_choice_of_port()))?;
    let admin = ports.take(environment::admin_port(&options)?, ports::ADMIN)?;
    let hooks: Vec<Hook> =
        plan.hooks.iter().filter(|hook| hook.service_ports.contains(&route.service_port)).cloned().collect();
    let paths = paths::of(&hooks, route.is_named, earlier.map(|sidecar| &sidecar.paths));
    let port = route.service_port.port;
    let secrets = certificate.secrets.clone();
    let mut sidecar =
        Sidecar { name: "failopen".to_owned(), port, listen, admin, paths, secrets, ..Sidecar::default() };
    note_caveats(plan, backend, &options, certificate, listen);

    let mut pod = pod_spec(backend.pod, &labels);
    if options.follows_hooks() {
        sidecar.service = rbac::service(plan, &[route.service_port], &hooks, None)?;
    }
    if options.uses_cluster() {
        generate(plan, service, ("v1", "ServiceAccount", &name), Value::Null)?;
        set(&mut pod, "serviceAccountName", name.clone());
    }
    let deployment = generate(plan, service, ("apps/v1", "Deployment", &name), deployment_spec(&labels, &pod))?;
    let namespace = Some(Object(service.0).namespace()).filter(|name| !name.is_empty()).unwrap_or(OWN_NAMESPACE);
    let blueprint = Blueprint {
        sidecar: &sidecar,
        options: &options,
        port_name: backend.target_port.name().unwrap_or("failopen"),
        admin_name: "failopen-admin",
        upstream: vec![
            ("UPSTREAM", format!("https://{}.{namespace}.svc:{port}", backend.name_with("upstream"))),
            ("UPSTREAM_SERVER_NAME", format!("{}.{namespace}.svc", Object(service.0).name())),
            ("UPSTREAM_CA", certificate.trust.clone()),
        ],
        certificate,
        hooks: &hooks,
        pod: Pod(&pod),
        webhook: backend.container,
        is_beside: false,
        drains_after: None,
        automounts_token: false,
    };
    container::install(plan, deployment, &blueprint)?;
    let (generated_for, options) = (Some(identity(Object(service.0))), Some(options));
    let assumed = plan.manifests.assumed_labels(backend.workload);
    let workload = assumed.map(|_| plan.manifests.object(backend.workload).name().to_owned());
    *plan.record(deployment) =
        Record { generated_for, options, workload, sidecars: vec![sidecar], ..Record::default() };
    Ok((deployment, listen))
}

fn note_caveats(plan: &mut Plan<'_>, backend: &Backend<'_>, options: &Options, certificate: &Certificate, listen: u16) {
    let who = format!("Deployment {}", backend.name_with("failopen"));
    if backend.pod.is_on_host_network() {
        plan.notes.add(&who, format!("on the host's network, as the webhook is: firewalls must admit port {listen}"));
    }
    if certificate.is_pinned && options.setting("UPSTREAM_CA").is_none() {
        plan.notes.warn(
            who,
            "it trusts exactly the webhook's certificate, so calls can fail while a new one spreads; give \
             --tls-secret with no key names, or name the CA's file with --set UPSTREAM_CA=PATH",
        );
    }
}

/// An earlier run's Deployment is undone like all else, and must have been made again.
pub(super) fn refuse_to_drop_any(plan: &Plan<'_>) -> Result<()> {
    let mut dropped =
        plan.earlier.iter().filter(|(id, record)| record.is_deployment() && !plan.records.contains_key(id));
    dropped.find_map(|(_, record)| record.generated_for.as_ref()).map_or(Ok(()), |service| {
        let service = service.trim_start_matches('/');
        Err(format!("a Deployment of ours stands in front of the Service {service}, which is not in the input: give the whole manifest").into())
    })
}

fn refuse_the_impossible(plan: &Plan<'_>, backend: &Backend<'_>, options: &Options) -> Result<()> {
    if options.undo_sidecar_flags().next().is_some() {
        let refusal = Refusal::from("--native and --keep-port are for a sidecar, and not for --standalone");
        return Err(refusal.cured_by(options.undo_sidecar_flags()));
    }
    if backend.route.targets.iter().any(|target| plan.earlier.contains_key(&target.workload)) {
        return Err("its pods have the sidecar: run uninject first".into());
    }
    if backend.service.ports().count() > 1 {
        let reason =
            "--standalone would take its other ports away from the webhook, unless they get a Service of their own";
        return Err(Refusal::from(reason).cured_by([Change::remove("standalone")]));
    }
    backend.service.selector().map(drop).ok_or_else(|| "it has no selector".into())
}

fn deployment_spec(labels: &Value, pod: &Value) -> Value {
    // A new pod on the host's network may need the ports of the one that it replaces.
    let on_host = Pod(pod).is_on_host_network();
    let pace = json!({"maxUnavailable": u8::from(on_host), "maxSurge": u8::from(!on_host)});
    json!({
        "replicas": 2,
        "selector": {"matchLabels": labels},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    })
}

fn pod_spec(webhook: Pod<'_>, labels: &Value) -> Value {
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
        set(&mut pod, field, webhook.field(field).cloned());
    }
    // Any other label of its selector leads to Windows nodes too.
    if webhook.is_windows() {
        set(&mut pod, "nodeSelector", json!({"kubernetes.io/os": "linux"}));
    }
    // A webhook is put there when the apiserver cannot reach the pods' network.
    if webhook.is_on_host_network() {
        set(&mut pod, "hostNetwork", true);
        set(&mut pod, "dnsPolicy", "ClusterFirstWithHostNet");
    }
    let mut security = json!({});
    // The key may be readable only through this group.
    set(&mut security, "fsGroup", webhook.security().id("fsGroup"));
    set(&mut security, "seccompProfile", webhook.security().seccomp().map(|_| json!({"type": "RuntimeDefault"})));
    set(&mut pod, "securityContext", Some(security).filter(|security| *security != json!({})));
    pod
}

fn generate(
    plan: &mut Plan<'_>,
    service: Service<'_>,
    (api_version, kind, name): (&str, &str, &str),
    spec: Value,
) -> Result<Id> {
    let (namespace, generated_for) = (Object(service.0).namespace(), Some(identity(Object(service.0))));
    let mut metadata = json!({"name": name, "labels": {"app.kubernetes.io/name": "failopen"}});
    set(&mut metadata, "namespace", Some(namespace).filter(|namespace| !namespace.is_empty()));
    let mut value = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
    set(&mut value, "spec", spec);
    plan.generate(value, Record { generated_for, ..Record::default() })
}
