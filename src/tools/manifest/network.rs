//! A Service and its ports, and a NetworkPolicy.

use serde_json::Value;

use super::object::Object;
use super::value::{at, is_tcp, list, port, text, texts, views};
use crate::verdict::Selector;

pub(crate) const SERVICE_PORTS: &str = "/spec/ports";
/// On an EndpointSlice, the name of its Service.
pub(crate) const SERVICE_LABEL: &str = "kubernetes.io/service-name";

views! {
    Service;
    ServicePort;
    NetworkPolicy;
    /// A rule for ingress or for egress.
    TrafficRule;
}

/// A pod's port, as a Service or a probe refers to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PortRef<'v> {
    Number(u16),
    Name(&'v str),
}

impl<'v> Service<'v> {
    /// The selector as it is written.
    pub fn labels(self) -> &'v Value {
        at(self.0, "/spec/selector")
    }

    /// `None` if the Service has no selector, and so selects no pod.
    pub fn selector(self) -> Option<Selector> {
        Some(Selector::from_value(self.labels(), Selector::of_labels)).filter(|selector| !selector.is_empty())
    }

    pub fn is_external_name(self) -> bool {
        at(self.0, "/spec/type") == "ExternalName"
    }

    pub fn ports(self) -> impl Iterator<Item = ServicePort<'v>> {
        list(self.0, SERVICE_PORTS).map(ServicePort)
    }

    pub fn tcp_ports(self) -> impl Iterator<Item = u16> {
        self.ports().filter_map(ServicePort::tcp_number)
    }

    pub fn tcp_port(self, number: u16) -> Option<ServicePort<'v>> {
        self.ports().find(|port| port.tcp_number() == Some(number))
    }

    pub fn target_port(self, number: u16) -> Option<PortRef<'v>> {
        self.tcp_port(number)?.target()
    }

    /// Whether any of these EndpointSlices gives it a ready endpoint on this port.
    pub fn is_ready(self, number: u16, slices: &[Value]) -> bool {
        let (own, port) = (Object(self.0), self.tcp_port(number));
        slices.iter().any(|slice| {
            (Object(slice).namespace(), Object(slice).label(SERVICE_LABEL)) == (own.namespace(), Some(own.name()))
                && list(slice, "/ports").any(|it| port.is_some_and(|port| port.name() == text(it, "/name")))
                && list(slice, "/endpoints").any(|endpoint| at(endpoint, "/conditions/ready") != false)
        })
    }
}

impl<'v> ServicePort<'v> {
    pub fn name(self) -> &'v str {
        text(self.0, "/name")
    }

    pub fn tcp_number(self) -> Option<u16> {
        port(self.0, "/port").filter(|_| is_tcp(self.0))
    }

    /// `targetPort` as it is written, or null.
    pub fn written_target(self) -> &'v Value {
        at(self.0, "/targetPort")
    }

    /// `targetPort`, which defaults to the port itself.
    pub fn target(self) -> Option<PortRef<'v>> {
        match self.written_target().as_str() {
            None | Some("") => port(self.written_target(), "").or(port(self.0, "/port")).map(PortRef::Number),
            Some(name) => Some(PortRef::Name(name)),
        }
    }
}

impl<'v> PortRef<'v> {
    pub fn number(self) -> Option<u16> {
        let Self::Number(number) = self else { return None };
        Some(number)
    }

    pub fn name(self) -> Option<&'v str> {
        let Self::Name(name) = self else { return None };
        Some(name)
    }
}

impl From<PortRef<'_>> for Value {
    fn from(port: PortRef<'_>) -> Self {
        port.name().map_or_else(|| port.number().into(), Value::from)
    }
}

/// A port of a pod, which a rule can admit by its number or by its name.
#[derive(Clone, Copy)]
pub(crate) struct PodPort<'n> {
    pub number: u16,
    pub name: Option<&'n str>,
}

impl<'v> NetworkPolicy<'v> {
    pub const INGRESS: &'static str = "/spec/ingress";

    pub fn selector(self) -> Selector {
        Selector::from_value(at(self.0, "/spec/podSelector"), Selector::read)
    }

    pub fn ingress(self) -> impl Iterator<Item = TrafficRule<'v>> {
        list(self.0, Self::INGRESS).map(TrafficRule)
    }

    pub fn egress(self) -> impl Iterator<Item = TrafficRule<'v>> {
        list(self.0, "/spec/egress").map(TrafficRule)
    }

    pub fn limits_ingress(self) -> bool {
        let mut types = texts(self.0, "/spec/policyTypes").peekable();
        types.peek().is_none() || types.any(|it| it == "Ingress")
    }

    pub fn limits_egress(self) -> bool {
        texts(self.0, "/spec/policyTypes").any(|it| it == "Egress") || self.egress().next().is_some()
    }
}

impl<'v> TrafficRule<'v> {
    /// The peers that an ingress rule admits. One that lists none admits anyone.
    pub fn peers(self) -> &'v [Value] {
        list(self.0, "/from").as_slice()
    }

    pub fn admits(self, wanted: PodPort<'_>) -> bool {
        let covers = |entry: &Value| match (at(entry, "/port"), port(entry, "/port")) {
            (Value::Null, _) => true,
            (_, Some(first)) => (first..=port(entry, "/endPort").unwrap_or(first)).contains(&wanted.number),
            (named, None) => named.as_str() == wanted.name,
        };
        let mut ports = list(self.0, "/ports");
        ports.len() == 0 || ports.any(|entry| is_tcp(entry) && covers(entry))
    }
}
