//! A NetworkPolicy.

use serde_json::Value;

use super::value::{at, is_tcp, list, port, texts, views};
use crate::verdict::Selector;

views! {
    NetworkPolicy;
    /// A rule for ingress or for egress.
    TrafficRule;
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

    pub fn limits_egress(self) -> bool {
        texts(self.0, "/spec/policyTypes").any(|sort| sort == "Egress") || self.egress().next().is_some()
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
