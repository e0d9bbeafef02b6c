//! Keeps calls reaching a failopen that has a new port, whatever an upgrade does to Services and NetworkPolicies.
//!
//! A Service must target the port by name. One policy turns a number into that name on every write. It cannot see the
//! pods, so another gives each of them a port of that name, whether it gets the sidecar or not.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::cel::{self, ALL, Policy, Scope, any_port, change_port, is_port, literal};
use super::translate::{LABEL, Translation, has_named};
use crate::tools::inject::access::ingress_rule;
use crate::tools::inject::plan::{NamedPort, PodList, labelled};
use crate::tools::inject::record::{ANNOTATION, Record};
use crate::tools::inject::refusal::{Problem, Result};
use crate::tools::manifest::value::set;
use crate::tools::manifest::{
    Id, Object, PodPort, PortRef, Service, ServicePortId, Target, Topology, TrafficRule, Workload, has_number,
};

pub(super) struct ServicePolicies<'p> {
    topology: &'p Topology<'p>,
    service: Object<'p>,
    namespace: &'p str,
    ports: Vec<Port<'p>>,
}

struct Port<'p> {
    /// The Service's own port, the webhook's, and the name that stands for that or for failopen's.
    port: u16,
    number: u16,
    name: &'p str,
    targets: &'p [Target],
    /// The Service selects workloads that do not serve this port.
    has_others: bool,
    /// The name is not the chart's, so no pod has it unless we give it.
    is_our_name: bool,
    step: Step,
}

#[derive(PartialEq)]
enum Step {
    /// The chart targets the name, and the policies are there in case it turns to the number.
    AlreadyByName,
    /// The Service is left alone until a second step.
    Pending,
    Retargeted,
}

impl<'p> ServicePolicies<'p> {
    pub fn new(topology: &'p Topology<'p>, id: Id, namespace: &'p str, translation: &Translation<'p>) -> Result<Self> {
        let port = |&(port, NamedPort { number, name, is_charts_name }): &(u16, &'p NamedPort)| {
            let targets = topology.targets(ServicePortId { service: id, port });
            let step = match topology.service(id).target_port(port) {
                Some(PortRef::Name(_)) => Step::AlreadyByName,
                _ if translation.values.retargeted.contains(&port) => Step::Retargeted,
                _ => Step::Pending,
            };
            let (name, has_others) = (
                name.as_deref().ok_or(Problem::PolicyAndSeveralNames)?,
                topology.selected_by(id).len() > targets.len(),
            );
            Ok(Port { port, number: *number, name, targets, has_others, is_our_name: !is_charts_name, step })
        };
        let ports = translation.values.named_ports.iter().map(port).collect::<Result<_>>()?;
        Ok(Self { topology, service: topology.object(id), namespace, ports })
    }

    pub fn targets_our_name(&self) -> bool {
        self.ports.iter().any(|port| port.step == Step::Retargeted && port.is_our_name)
    }

    /// These come with the first of two steps too, so that no pod is without the name by the second.
    pub fn pod_policies(&self) -> Vec<Policy> {
        let mut selectors = IndexSet::new();
        for port in &self.ports {
            // Under a number, every pod that the Service selects is an endpoint, and must stay one.
            selectors.extend((port.step != Step::AlreadyByName).then(|| Service(self.service.0).labels().clone()));
            let needs_own =
                |it: &&Target| port.step == Step::AlreadyByName || self.topology.assumed_labels(it.workload).is_some();
            selectors.extend(
                port.targets
                    .iter()
                    .filter(needs_own)
                    .map(|it| self.topology.workload(it.workload).identifying_labels()),
            );
        }
        let mutations = self
            .ports
            .iter()
            .flat_map(|port| port.free_the_name(self.topology).into_iter().chain([port.give_the_name()]));
        let policy = |(index, labels)| {
            let suffix = if index == 0 { ".pods".to_owned() } else { format!(".pods-{}", index + 1) };
            self.policy(&suffix, Scope::Pods(labels), cel::container_variables(), mutations.clone().collect())
        };
        selectors.into_iter().enumerate().map(policy).collect()
    }

    /// It also gives the Service the record that `inject` would, for `uninject` and for a later run with `--live`.
    pub fn service_policy(&self) -> Option<Policy> {
        let (service, ports) =
            (Service(self.service.0), || self.ports.iter().filter(|port| port.step != Step::Pending));
        ports().next()?;
        // It has nothing that depends on the input's form, so that a later run's policy knows it by its text.
        let written = |port: &Port<'_>| {
            service.tcp_port(port.port).map(|it| it.written_target().clone()).filter(|it| !it.is_string())
        };
        let target_ports = ports().map(|port| (port.port, written(port).unwrap_or(port.number.into()))).collect();
        let record = &*Record { target_ports, ..Record::default() }.to_text();
        let selects = |(key, value): (&String, &Value)| {
            format!("object.spec.?selector[?{}] == optional.of({})", literal(&**key), cel::write(value, 0))
        };
        let is_as_planned =
            |port: &Port<'_>| format!("({} ||\n  {})", port.has(port.by_number()), port.has(port.by_name()));
        let conditions: Vec<_> =
            service.labels().as_object().into_iter().flatten().map(selects).chain(ports().map(is_as_planned)).collect();

        let needs_switch = ports().map(|port| port.has(port.by_number())).collect::<Vec<_>>().join(" || ");
        let mut switch: Vec<_> = ports().map(|port| port.retarget(port.by_number(), port.by_name())).collect();
        switch.extend(cel::set_metadata("annotations", ANNOTATION, record));

        // An upgrade may change the selector, and leave in place a name that the new pods do not get.
        let mut restore: Vec<_> =
            ports().filter(|it| it.is_our_name).map(|it| it.retarget(it.by_name(), it.by_number())).collect();
        let removal = cel::remove(&literal(cel::metadata_pointer("annotations", ANNOTATION)));
        let is_our_record = format!("{} ==\n  {}", cel::annotation(ANNOTATION), literal(record));
        restore.push(cel::when(&is_our_record, &[format!("[{removal}]")]));
        let mutations = vec![
            cel::when(&format!("variables.fits && ({needs_switch})"), &switch),
            cel::when("!variables.fits", &restore),
        ];
        Some(self.policy(
            "",
            Scope::Service(self.service.name().to_owned()),
            vec![("fits".to_owned(), cel::all(&conditions))],
            mutations,
        ))
    }

    fn policy(&self, suffix: &str, scope: Scope, variables: Vec<(String, String)>, mutations: Vec<String>) -> Policy {
        let (name, namespace) = (self.service.derived_name(self.namespace) + suffix, self.namespace.to_owned());
        Policy { name, namespace, scope, variables, mutations, record: None }
    }
}

impl<'p> Port<'p> {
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

    /// An upgrade may part the name from the number. Either the webhook has moved with the name, and nothing must change;
    /// or it has stayed on the number, and calls would go to another port unless that gives the name up. It is taken to
    /// have stayed only where its arguments or the number's new name say so.
    fn free_the_name(&self, topology: &Topology<'_>) -> Option<String> {
        let (name, number) = (self.by_name(), self.by_number());
        let texts = self.targets.iter().filter_map(|it| topology.container(it)).flat_map(|it| it.texts());
        let statements: Vec<_> = texts.filter(|text| has_number(text, self.number)).collect();
        let is_stated =
            (!statements.is_empty()).then(|| format!(" || c.texts.exists(text, text in {})", literal(statements)));
        let has_stayed = any_port(&format!(
            r#"{} && !p.?name.orValue("").matches("metric|health|probe") &&
  (p.?name.orValue("").matches("^$|hook|admission|inject|serv"){})"#,
            is_port(number),
            is_stated.unwrap_or_default()
        ));
        let holds_it = format!("c.ports.exists(p, {} && !({}))", is_port(name), is_port(number));
        let holders = format!(r#"{ALL}.filter(c, !c.name.startsWith("failopen") && {holds_it})"#);
        let renaming = change_port("c", name, PortRef::Name(&format!("not-{}", self.number))).join(" +\n");
        let condition = format!("{has_stayed} &&\nsize({holders}) > 0");
        (self.step != Step::AlreadyByName)
            .then(|| cel::when(&condition, &[format!("{holders}.map(c,\n{renaming})[0]")]))
    }

    /// The port is added, and none is renamed, since other Services and probes may use the chart's name for it.
    fn give_the_name(&self) -> String {
        let number = is_port(self.by_number());
        let holders = format!("({ALL}.filter(c, c.ports.exists(p, {number})) + {ALL})");
        // On the host's network, two ports of a pod may have one number only if their hostIP is spelt differently.
        let has_no_address = any_port(&format!("{number} && has(p.hostPort) && !has(p.hostIP)"));
        let host = format!(r#"object.spec.?hostNetwork.orValue(false) && {has_no_address} ? "0.0.0.0" : """#);
        let port = format!(
            "{{\"name\": dyn({}), \"containerPort\": dyn({}),\n    \"hostIP\": dyn({host})}}",
            literal(self.name),
            self.number
        );
        let create = cel::when("!has(c.spec.ports)", &[format!("[{}]", cel::add(r#"c.path + "/ports""#, "[]"))]);
        let operations =
            format!("{holders}.map(c,\n  {create} +\n  [{}])[0]", cel::add(r#"c.path + "/ports/-""#, &port));

        // The name makes a pod an endpoint, so one that has no webhook must not get it.
        let containers: IndexSet<_> =
            self.targets.iter().map(|it| has_named(PodList::Containers, &it.container)).collect();
        let (has_webhook, has_number) = (Vec::from_iter(containers).join(" || "), any_port(&number));
        let is_endpoint = match (&self.step, self.has_others) {
            (Step::AlreadyByName, true) => format!(" &&\n({has_webhook}) && {has_number}"),
            (Step::AlreadyByName, false) => format!(" &&\n({has_webhook}) && ({has_number} || !{})", any_port("true")),
            (_, true) => format!(" &&\n({has_webhook} || {has_number})"),
            (_, false) => String::new(),
        };
        cel::when(&format!("!{}{is_endpoint}", any_port(&is_port(self.by_name()))), &[operations])
    }
}

/// The `rules` that the plan adds to today's NetworkPolicies, as one of our own. That shuts out all that it does not admit,
/// and may outlive the chart's. So it selects only pods that have the sidecar, and admits the webhook's own port too.
pub(super) fn own_policy<'v>(
    workload: Object<'_>,
    namespace: &str,
    rules: impl Iterator<Item = &'v Value>,
    ports: &[(u16, u16)],
) -> Option<Value> {
    let mut ingress = IndexSet::new();
    for rule in rules.map(TrafficRule) {
        let is_for_it = |both: &[u16; 2]| both.iter().any(|&number| rule.admits(PodPort { number, name: None }));
        ingress.extend(
            ports
                .iter()
                .map(|&(port, listen)| [listen, port])
                .filter(is_for_it)
                .map(|both| ingress_rule(rule.peers(), &both)),
        );
    }
    let mut labels = Workload(workload.0).identifying_labels();
    set(&mut labels, LABEL.0, LABEL.1);
    let ingress = Vec::from_iter(ingress);
    let spec = json!({"podSelector": {"matchLabels": labels}, "policyTypes": ["Ingress"], "ingress": ingress});
    let header = ["networking.k8s.io/v1", "NetworkPolicy", namespace, &workload.derived_name(namespace)];
    (!ingress.is_empty()).then(|| labelled(header, json!({"spec": spec})))
}

/// Adds failopen's port to each rule that admits the webhook's by number, as a NetworkPolicy is written. An upgrade may
/// give the pods any label but those of the workload's selector, so only those rule a NetworkPolicy out.
pub(super) fn extend_later_policies(workload: Object<'_>, namespace: &str, ports: &[(u16, u16)]) -> Option<Policy> {
    let may_select = r#"object.spec.?podSelector.?matchLabels.orValue({}).all(key, value,
  !(key in variables.labels) || variables.labels[key] == value) &&
object.spec.?podSelector.?matchExpressions.orValue([]).all(e,
  !(e.key in variables.labels) || e.operator == "Exists" ||
  (e.operator != "DoesNotExist" && (variables.labels[e.key] in e.values) == (e.operator == "In")))"#;
    let admits = |port: u16| {
        let range = format!("type(p.port) == int && p.port <= {port} && {port} <= p.?endPort.orValue(p.port)");
        format!("rule.?ports.orValue([]).exists(p, p.protocol == \"TCP\" && has(p.port) &&\n    {range})")
    };
    let extension = |&(port, listen): &(u16, u16)| {
        let addition = cel::add(
            r#""/spec/ingress/" + string(i) + "/ports/-""#,
            &literal(json!({"port": listen, "protocol": "TCP"})),
        );
        let rules = format!(
            "object.spec.?ingress.orValue([]).transformList(i, rule,\n  {} &&\n  !{},\n  {addition})",
            admits(port),
            admits(listen)
        );
        cel::when("variables.maySelect", &[rules])
    };
    let variables =
        [("labels", literal(Workload(workload.0).identifying_labels())), ("maySelect", may_select.to_owned())];
    (!ports.is_empty()).then(|| Policy {
        name: format!("failopen.{namespace}.networkpolicy.{}", workload.reference().replace('/', ".")),
        namespace: namespace.to_owned(),
        scope: Scope::NetworkPolicies,
        variables: variables.map(|(name, expression)| (name.to_owned(), expression)).into(),
        mutations: ports.iter().map(extension).collect(),
        record: None,
    })
}
