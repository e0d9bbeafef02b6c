//! Finds what the apiserver would refuse, and the views would read as absent.

use serde_json::Value;

use super::hook::Webhook;
use super::object::{Kind, Object};
use super::service::SERVICE_PORTS;
use super::set::Manifests;
use super::value::{at, list};

impl Manifests {
    pub fn check_usable(&self) -> Result<(), String> {
        let kinds = [Kind::WebhookConfiguration, Kind::Service, Kind::Workload, Kind::Autoscaler];
        kinds.into_iter().flat_map(|kind| self.within("", kind)).map(|id| self.object(id)).try_for_each(|object| {
            let checked = match object.kind() {
                Some(Kind::WebhookConfiguration) => Webhook::check_all_in(object),
                _ => check_numbers(object),
            };
            checked.map_err(|problem| format!("{object}: {problem}"))
        })
    }
}

fn check_numbers(Object(object): Object<'_>) -> Result<(), String> {
    let is_number = |value: &Value| value.is_null() || value.is_u64();
    let is_name = |value: &Value| value.as_str().is_some_and(|name| name.parse::<u64>().is_err());
    let ports = || list(object, SERVICE_PORTS);
    let fields = [
        ("replicas", is_number(at(object, "/spec/replicas"))),
        ("minReplicas", is_number(at(object, "/spec/minReplicas"))),
        ("port", ports().all(|port| is_number(at(port, "/port")))),
        ("targetPort", ports().map(|port| at(port, "/targetPort")).all(|target| is_number(target) || is_name(target))),
    ];
    let unusable = fields.into_iter().find(|(_, is_usable)| !is_usable);
    unusable.map_or(Ok(()), |(field, _)| Err(format!("{field} must be a whole number, with no quotes")))
}
