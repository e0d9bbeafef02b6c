//! Plans failopen as a Deployment of its own, which outlives the webhook's pods.

use serde_json::{Map, Value, json};

use super::access::{self, APISERVER_PORTS, Grantee, ingress_rule, tcp_ports};
use super::certificate::Assignment;
use super::container::{Additions, Blueprint};
use super::options::{Flag, StoredOptions};
use super::plan::{Edit, Placed, Planner, Requirement, labelled};
use super::ports::{self, PodPorts, Ports};
use super::ranking::WebhookServer;
use super::record::{Record, Sidecar, identity};
use super::refusal::{Problem, Result};
use super::routes::Route;
use super::{settings, sidecar};
use crate::tools::manifest::value::{push, set};
use crate::tools::manifest::{
    Kind, NetworkPolicy, OWN_NAMESPACE, Object, Pod, PodPort, PortRef, Service, ServicePortId,
};

/// One Deployment, while it is being planned.
struct Standalone<'s, 'p> {
    planner: &'s mut Planner<'p>,
    route: Route,
    service: Object<'p>,
    target_port: PortRef<'p>,
    /// The number behind `target_port`, if it is known.
    port: Option<u16>,
    webhook: WebhookServer<'p>,
    earlier: Option<&'p Record>,
    options: StoredOptions,
    /// The name of the Deployment and of most objects around it, and that of the webhook's new Service.
    name: String,
    upstream: String,
    /// The Service's own keys with new values. `kubectl apply` merges a selector, so an old key would otherwise stay.
    labels: Value,
}

pub(super) fn add(planner: &mut Planner<'_>, route: Route, secrets: &Assignment, host: &mut Ports) -> Result<()> {
    let (Planner { topology, options, earlier, .. }, ServicePortId { service: id, port }) =
        (&*planner, route.service_port);
    let (topology, earlier) = (*topology, earlier.standalone(topology, id).map(|(_, record)| record));
    let (service, target) = (topology.object(id), topology.targets(route.service_port).first());
    let Some(target_port) = topology.service(id).target_port(port) else { return Ok(()) };
    let keys = topology.service(id).labels().as_object().into_iter().flat_map(Map::keys);
    let mut this = Standalone {
        route,
        service,
        target_port,
        port: target.map(|target| target.port).or(target_port.number()),
        webhook: WebhookServer::new(topology, target, id, vec![route.service_port]),
        earlier,
        options: options.stored.over(earlier.and_then(|record| record.options.as_ref())),
        name: name(service, "failopen"),
        upstream: name(service, "upstream"),
        labels: keys.map(|key| (key.clone(), name(service, "failopen"))).collect(),
        planner,
    };
    this.refuse_the_impossible()?;
    let ports = json!([{"port": port, "protocol": "TCP", "targetPort": Value::from(target_port)}]);
    this.create(
        ["v1", "Service", &this.upstream.clone()],
        json!({"selector": Service(service.0).labels(), "ports": ports}),
        Record::default(),
    )?;
    let listen = this.add_deployment(secrets, host)?;
    let spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": this.labels}});
    this.create(["policy/v1", "PodDisruptionBudget", &this.name.clone()], spec, Record::default())?;
    this.open_network(listen)?;
    this.switch(listen);
    Ok(())
}

/// The name of an object that is made for a Service, of 63 characters at most.
pub(super) fn name(service: Object<'_>, suffix: &str) -> String {
    format!("{}-{suffix}", format!("{:.54}", service.name()).trim_end_matches('-'))
}

impl Standalone<'_, '_> {
    fn refuse_the_impossible(&self) -> Result<()> {
        let (Planner { topology, earlier, .. }, service) = (&*self.planner, Service(self.service.0));
        let for_sidecars = self.options.flags_among(&[Flag::Native, Flag::KeepPort]);
        Err(match topology.targets(self.route.service_port) {
            _ if !for_sidecars.is_empty() => Problem::OnlyForSidecar(for_sidecars),
            targets if targets.iter().any(|target| earlier.records.contains_key(&target.workload)) => {
                Problem::HasSidecar
            }
            _ if service.ports().count() > 1 => Problem::HasOtherPorts,
            _ if service.selector().is_none() => Problem::NoSelector,
            _ => return Ok(()),
        }
        .into())
    }

    fn create(&mut self, [api_version, kind, name]: [&str; 3], spec: Value, record: Record) -> Result<()> {
        let record = Record { generated_for: Some(identity(self.service)), ..record };
        let header = [api_version, kind, self.service.namespace(), name];
        self.planner.create(self.route.service_port.service, header, json!({"spec": spec}), record)
    }

    fn lay_out(&self, host: &mut Ports) -> Result<Sidecar> {
        let (topology, earlier) = (self.planner.topology, self.earlier.and_then(|record| record.sidecars.first()));
        let running = earlier.filter(|sidecar| !sidecar.needs_new_ports);
        // Listening where the webhook does suits the same firewalls, and leaves only the selector to switch. But on the
        // host's network, the two may share a node.
        let (mut ports, same) = if self.webhook.pod().is_on_host_network() {
            (PodPorts::of(topology, self.webhook.workload, self.port.into_iter(), host), None)
        } else {
            (PodPorts::default(), self.port)
        };
        let given = self.options.port.map(|port| (port, Flag::Port));
        let listen = ports.take(given, running.map(|it| it.listen).or(same), ports::LISTEN)?;
        let admin = ports.take_admin(&self.options, running.map(|it| it.admin))?;
        let paths = settings::paths(
            &topology.hooks_on(&[self.route.service_port]),
            self.route.is_named,
            earlier.map(|it| &it.paths),
        );
        let (port, secrets) = (self.route.service_port.port, earlier.map(|it| it.secrets.clone()).unwrap_or_default());
        Ok(Sidecar { name: "failopen".to_owned(), port, listen, admin, paths, secrets, ..Sidecar::default() })
    }

    /// Returns the port that it listens on.
    fn add_deployment(&mut self, secrets: &Assignment, host: &mut Ports) -> Result<u16> {
        let (topology, service_port, name) = (self.planner.topology, self.route.service_port, self.name.clone());
        let (mut sidecar, hooks) = (self.lay_out(host)?, topology.hooks_on(&[service_port]));
        let certificate =
            secrets.certificate(self.planner.options, &self.webhook, &self.options, &sidecar.secrets, true)?;
        sidecar.secrets = certificate.secrets.clone();
        if self.options.follows_hooks() {
            sidecar.service = access::service_setting(self.planner, &[service_port], &hooks, None)?;
        }
        let (mut pod, header) = (
            pod_spec(self.webhook.pod(), &self.labels),
            labelled(["apps/v1", "Deployment", self.service.namespace(), &name], Value::Null),
        );
        if self.options.uses_cluster() {
            self.create(["v1", "ServiceAccount", &name], Value::Null, Record::default())?;
            set(&mut pod, "serviceAccountName", &*name);
        }
        let (who, port_name) = (Object(&header).to_string(), self.target_port.name().unwrap_or("failopen").to_owned());
        let blueprint = Blueprint {
            who: &who,
            sidecar: &sidecar,
            options: &self.options,
            port_name: &port_name,
            admin_name: "failopen-admin",
            upstream: self.upstream_settings(&certificate.trust),
            certificate: &certificate,
            hooks: &hooks,
            pod: Pod(&pod),
            webhook: self.webhook.container,
            is_beside: false,
            drains_after: None,
            automounts_token: false,
        };
        let mut additions = Additions::default();
        let (container, settings) = additions.add(self.planner, &blueprint)?;
        let grantee = Grantee {
            owner: service_port.service,
            workload: Object(&header),
            account: &name,
            hooks: &hooks,
            earlier: self.earlier,
        };
        let record = Record {
            generated_for: Some(identity(self.service)),
            role: self.options.uses_cluster().then(|| access::grant(self.planner, &grantee, &settings)).transpose()?,
            options: Some(self.options.clone()),
            sidecars: vec![sidecar.clone()],
            workload: topology
                .assumed_labels(self.webhook.workload)
                .map(|_| topology.object(self.webhook.workload).name().to_owned()),
            ..Record::default()
        };
        self.create(["apps/v1", "Deployment", &name], deployment_spec(&self.labels, pod, additions), record.clone())?;
        self.note(&who, certificate.is_pinned);
        let listen = sidecar.listen;
        let placed = Placed { sidecar, container, port_name, obstacle: None, deployment: Some(record) };
        self.planner.placed.insert((service_port.service, service_port.port), placed);
        Ok(listen)
    }

    fn upstream_settings(&self, trust: &str) -> Vec<(&'static str, String)> {
        let namespace = Some(self.service.namespace()).filter(|name| !name.is_empty()).unwrap_or(OWN_NAMESPACE);
        vec![
            ("UPSTREAM", format!("https://{}.{namespace}.svc:{}", self.upstream, self.route.service_port.port)),
            ("UPSTREAM_SERVER_NAME", format!("{}.{namespace}.svc", self.service.name())),
            ("UPSTREAM_CA", trust.to_owned()),
        ]
    }

    fn note(&mut self, who: &str, is_pinned: bool) {
        let network =
            if self.webhook.pod().is_on_host_network() { ", on the host's network as the webhook is" } else { "" };
        let layout =
            format!("two replicas{network}, with a disruption budget, in front of the new Service {}", self.upstream);
        self.planner.note(who, layout);
        if is_pinned && self.options.setting("UPSTREAM_CA").is_none() {
            self.planner.warn(
                who,
                "it trusts exactly the webhook's certificate, so calls can fail while a new one spreads; give \
                 --tls-secret with no key names, or name the CA's file with --set UPSTREAM_CA=PATH",
            );
        }
    }

    /// Lets the webhook's callers reach failopen, and failopen the webhook.
    fn open_network(&mut self, listen: u16) -> Result<()> {
        let (topology, selector) = (self.planner.topology, json!({"matchLabels": self.labels}));
        let (port, mut ingress) =
            (PodPort { number: self.port.unwrap_or(listen), name: self.target_port.name() }, Vec::new());
        for (id, policy) in access::policies_over(topology, self.webhook.workload) {
            for existing in policy.ingress().filter(|rule| rule.admits(port)) {
                ingress.push(ingress_rule(existing.peers(), &[listen]));
                if !existing.peers().is_empty() {
                    self.planner.note(Object(policy.0), "extended for failopen");
                    access::add_rule(
                        self.planner,
                        id,
                        ingress_rule(&[json!({"podSelector": selector})], &[port.number]),
                    )?;
                }
            }
        }
        let policies = topology.within(self.service.namespace(), Kind::NetworkPolicy).into_iter();
        let mut policies = policies.map(|id| NetworkPolicy(topology.object(id).0));
        let limits_egress =
            policies.any(|it| it.limits_egress() && it.selector().matches(|key| self.labels.get(key)?.as_str()));
        let types = [(!ingress.is_empty()).then_some("Ingress"), limits_egress.then_some("Egress")];
        let mut spec =
            json!({"podSelector": selector, "policyTypes": Vec::from_iter(types.iter().flatten()), "ingress": ingress});
        if limits_egress {
            let webhook = json!({"podSelector": {"matchLabels": Service(self.service.0).labels()}});
            push(&mut spec, "/egress", json!({"to": [webhook], "ports": tcp_ports(&[port.number])}));
            push(
                &mut spec,
                "/egress",
                json!({"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]}),
            );
        }
        if limits_egress && (self.options.uses_cluster() || self.options.setting("KUBECONFIG").is_some()) {
            push(&mut spec, "/egress", json!({"ports": tcp_ports(&APISERVER_PORTS)}));
            self.planner.note(
                format!("NetworkPolicy {}", self.name),
                "it allows egress to ports 443 and 6443, for the apiserver. If `kubectl get endpointslices kubernetes -n \
                 default` shows another port, allow that too",
            );
        }
        if types == [None, None] {
            return Ok(());
        }
        self.create(["networking.k8s.io/v1", "NetworkPolicy", &self.name.clone()], spec, Record::default())
    }

    /// Done in the same step, this could leave a Fail hook with no endpoints, rejecting failopen's own pods.
    fn switch(self, listen: u16) {
        let (planner, ServicePortId { service, port }) = (self.planner, self.route.service_port);
        planner.require(service, [Requirement::Targets { port, by_name: None }]);
        let was_switched = planner.earlier.records.get(&service).is_some_and(|record| record.selector.is_some());
        if planner.options.switch_service || (was_switched && !planner.options.takes_back(Flag::SwitchService)) {
            planner.record(service).selector = Some(Service(self.service.0).labels().clone());
            planner.edit(service, Edit::Select(self.labels));
            planner.note(self.service, "now selects failopen's pods");
            if self.target_port.number().is_some_and(|number| number != listen) {
                sidecar::retarget(planner, self.route.service_port, listen.into());
            }
        }
    }
}

fn deployment_spec(labels: &Value, mut pod: Value, additions: Additions) -> Value {
    for (list, item) in additions.items {
        if !list.has(Pod(&pod), &item) {
            push(&mut pod, list.field(), item);
        }
    }
    // A new pod on the host's network may need the ports of the one that it replaces.
    let on_host = Pod(&pod).is_on_host_network();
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
