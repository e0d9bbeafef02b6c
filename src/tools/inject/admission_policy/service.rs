//! The policies for a Service whose numeric `targetPort` must become a name.
//!
//! One rewrites the Service on every write. It cannot see the pods, so another gives each pod that the Service selects
//! a port of that name, whether it gets the sidecar or not.

use serde_json::Value;

use super::cel::{self, literal};
use super::containers::{self, ALL, any_port, change_port, is_port};
use super::policy::{self, Policy, Scope};
use super::workload::Covered;
use crate::tools::inject::plan::Plan;
use crate::tools::inject::record::{ANNOTATION, Record};
use crate::tools::inject::refusal::{Refusal, Result};
use crate::tools::inject::route::Route;
use crate::tools::manifest::{Id, Object, PortRef, Service, ServicePortId};

pub(super) struct Retargeted<'p> {
    object: Object<'p>,
    namespace: &'p str,
    ports: Vec<Port<'p>>,
    /// The labels of workloads whose pods give themselves the Service's only at run time.
    unlabelled: Vec<Value>,
}

struct Port<'p> {
    /// The Service's own port, the number that it targets, and the name that it is to target.
    port: u16,
    number: u16,
    name: &'p str,
    /// The name is not the chart's, so no pod has it unless we give it.
    is_our_name: bool,
    /// It is not waiting for a second step.
    is_switched: bool,
}

impl<'p> Retargeted<'p> {
    pub fn all(plan: &'p Plan<'_>, routes: &[Route], workloads: &[Covered<'p>]) -> Result<Vec<Self>> {
        let mut services: Vec<_> = routes.iter().map(|route| route.service_port.service).collect();
        services.sort_unstable();
        services.dedup();
        services.into_iter().filter_map(|service| Self::new(plan, service, routes, workloads).transpose()).collect()
    }

    fn new(plan: &'p Plan<'_>, id: Id, routes: &[Route], workloads: &[Covered<'p>]) -> Result<Option<Self>> {
        let (object, mut ports) = (plan.manifests.object(id), Vec::new());
        for route in routes.iter().filter(|route| route.service_port.service == id) {
            ports.extend(Port::new(plan, route, workloads).map_err(|it| it.about(&object.to_string()).against([id]))?);
        }
        let selected = plan.manifests.selected_by(id);
        let behind = || workloads.iter().filter(|workload| selected.contains(&workload.id));
        let unlabelled = behind().filter(|it| !it.record.runtime_labels.is_empty());
        let unlabelled = unlabelled.map(|it| it.injected.identifying_labels()).collect();
        let namespace = behind().next().map(|it| it.namespace).filter(|_| !ports.is_empty());
        Ok(namespace.map(|namespace| Self { object, namespace, ports, unlabelled }))
    }

    /// These come with the first of two steps too, so that no pod is without the name by the second.
    pub fn pod_policies(&self) -> impl Iterator<Item = Policy> {
        let selectors = [Service(self.object.0).labels()].into_iter().chain(&self.unlabelled);
        selectors.enumerate().map(|(index, labels)| Policy {
            name: format!("{}.pods{}", self.name(), if index == 0 { String::new() } else { format!("-{}", index + 1) }),
            namespace: self.namespace.to_owned(),
            scope: Scope::Pods(labels.clone()),
            variables: containers::variables(),
            mutations: self.ports.iter().flat_map(|port| [port.free_the_name(), port.give_the_name()]).collect(),
        })
    }

    /// It also gives the Service the record that `inject` would, for `uninject` and for a later run with `--live`.
    pub fn service_policy(&self) -> Option<Policy> {
        // It has nothing that depends on the input's form, so that a later run's policy knows it by its text.
        let target_ports = Record::read(self.object).ok()??.target_ports;
        let record = &*Record { target_ports, ..Record::default() }.to_text();
        let ports = || self.ports.iter().filter(|port| port.is_switched);
        let labels = Service(self.object.0).labels().as_object().into_iter().flatten();
        let selects = |(key, value): (&String, &Value)| {
            format!("object.spec.?selector[?{}] == optional.of({})", literal(&**key), cel::write(value, 0))
        };
        let is_as_planned =
            |port: &Port<'_>| format!("({} ||\n  {})", port.has(port.by_number()), port.has(port.by_name()));
        let conditions: Vec<_> = labels.map(selects).chain(ports().map(is_as_planned)).collect();

        let needs_switch = ports().map(|port| port.has(port.by_number())).collect::<Vec<_>>().join(" || ");
        let mut switch: Vec<_> = ports().map(|port| port.retarget(port.by_number(), port.by_name())).collect();
        switch.extend(cel::set_metadata("annotations", ANNOTATION, record));

        // An upgrade may change the selector, and leave in place a name that the new pods do not get.
        let ours = ports().filter(|port| port.is_our_name);
        let mut restore: Vec<_> = ours.map(|port| port.retarget(port.by_name(), port.by_number())).collect();
        let removal = cel::remove(&literal(cel::metadata_pointer("annotations", ANNOTATION)));
        let is_our_record = format!("{} ==\n  {}", cel::annotation(ANNOTATION), literal(record));
        restore.push(cel::when(&is_our_record, &[format!("[{removal}]")]));
        Some(Policy {
            name: self.name(),
            namespace: self.namespace.to_owned(),
            scope: Scope::Service(self.object.name().to_owned()),
            variables: vec![("fits".to_owned(), cel::all(&conditions))],
            mutations: vec![
                cel::when(&format!("variables.fits && ({needs_switch})"), &switch),
                cel::when("!variables.fits", &restore),
            ],
        })
    }

    pub fn targets_our_name(&self) -> bool {
        self.ports.iter().any(|port| port.is_switched && port.is_our_name)
    }

    fn name(&self) -> String {
        policy::name(self.namespace, "Service", self.object.name())
    }
}

impl<'p> Port<'p> {
    /// `None` if the route reaches failopen as it stands.
    fn new(plan: &'p Plan<'_>, route: &Route, workloads: &[Covered<'p>]) -> Result<Option<Self>> {
        let ServicePortId { service, port } = route.service_port;
        let is_switched = plan.records.get(&service).is_some_and(|it| it.target_ports.iter().any(|it| it.0 == port));
        if !is_switched && plan.manifests.reaches_failopen(route.service_port) {
            return Ok(None);
        }
        let sidecars = route.targets.iter().filter_map(|target| {
            let workload = workloads.iter().find(|workload| workload.id == target.workload)?;
            let sidecar = workload.record.sidecars.iter().find(|sidecar| sidecar.port == target.port)?;
            Some((target.port, workload.port_name(sidecar), sidecar.renamed.is_none()))
        });
        let mut sidecars: Vec<_> = sidecars.collect();
        sidecars.dedup();
        let [(number, name, is_our_name)] = sidecars[..] else {
            let reason = "its workloads have different names for the webhook's port, so pods with the sidecar and \
                          without it would share neither a name nor a number";
            return Err(Refusal::from(reason));
        };
        Ok(Some(Self { port, number, name, is_our_name, is_switched }))
    }

    fn by_number(&self) -> PortRef<'p> {
        PortRef::Number(self.number)
    }

    fn by_name(&self) -> PortRef<'p> {
        PortRef::Name(self.name)
    }

    /// Whether the Service has this port, with that target.
    fn has(&self, target: PortRef<'_>) -> String {
        format!("object.spec.?ports.orValue([]).exists(p, {})", self.targets(target))
    }

    /// Whether the Service's port `p` is this one, with that target.
    fn targets(&self, target: PortRef<'_>) -> String {
        format!(r#"p.port == {} && p.protocol == "TCP" && p.targetPort == {}"#, self.port, literal(target))
    }

    fn retarget(&self, from: PortRef<'_>, to: PortRef<'_>) -> String {
        let operation = cel::replace(r#""/spec/ports/" + string(i) + "/targetPort""#, &literal(to));
        format!("object.spec.?ports.orValue([]).transformList(i, p, {},\n  {operation})", self.targets(from))
    }

    /// If the pod still has the number and an upgrade gave the name to another port, calls would go there.
    fn free_the_name(&self) -> String {
        let (name, number) = (self.by_name(), self.by_number());
        let holds_it = format!("c.ports.exists(p, {} && !({}))", is_port(name), is_port(number));
        let holders = format!(r#"{ALL}.filter(c, !c.name.startsWith("failopen") && {holds_it})"#);
        let renaming = change_port("c", name, PortRef::Name(&format!("not-{}", self.number))).join(" +\n");
        let condition = format!("{} &&\nsize({holders}) > 0", any_port(&is_port(number)));
        cel::when(&condition, &[format!("{holders}.map(c,\n{renaming})[0]")])
    }

    /// The port is added, and none is renamed, since other Services and probes may use the chart's name for it.
    fn give_the_name(&self) -> String {
        let number = is_port(self.by_number());
        let holders = format!("({ALL}.filter(c, c.ports.exists(p, {number})) + {ALL})");
        // On the host's network, two ports of a pod may have one number only if their hostIP is spelt differently.
        let has_no_address = any_port(&format!("{number} && has(p.hostPort) && !has(p.hostIP)"));
        let is_twice = format!("object.spec.?hostNetwork.orValue(false) && {has_no_address}");
        let port = format!(
            r#"{{"name": dyn({}), "containerPort": dyn({}),
    "hostIP": dyn({is_twice} ? "0.0.0.0" : "")}}"#,
            literal(self.name),
            self.number,
        );
        let create = cel::when("!has(c.spec.ports)", &[format!("[{}]", cel::add(r#"c.path + "/ports""#, "[]"))]);
        let operations =
            format!("{holders}.map(c,\n  {create} +\n  [{}])[0]", cel::add(r#"c.path + "/ports/-""#, &port));
        cel::when(&format!("!{}", any_port(&is_port(self.by_name()))), &[operations])
    }
}
