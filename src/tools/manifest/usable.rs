//! Finds what the apiserver would refuse, and the views would read as absent or a printed command as a flag.

use serde_json::Value;

use super::hook::Hook;
use super::network::SERVICE_PORTS;
use super::object::{Kind, Object};
use super::set::Manifests;
use super::value::{at, list};
use super::workload::Workload;
use crate::verdict::names::{is_dns_label, is_dns_subdomain};

impl Manifests {
    pub fn check_usable(&self) -> Result<(), String> {
        let kinds = [Kind::WebhookConfiguration, Kind::Service, Kind::Workload, Kind::Autoscaler];
        kinds.into_iter().flat_map(|kind| self.within("", kind)).map(|id| self.object(id)).try_for_each(|object| {
            let checked = match object.kind() {
                Some(Kind::WebhookConfiguration) => Hook::check_all_in(object),
                _ => check_numbers(object),
            };
            checked.map_err(|problem| format!("{object}: {problem}"))
        })
    }

    /// A name that is absent is left to whatever applies the manifests.
    pub fn check_names(&self) -> Result<(), String> {
        use Kind::{Autoscaler, NetworkPolicy, Service, WebhookConfiguration};
        let kinds = [WebhookConfiguration, Service, Kind::Workload, NetworkPolicy, Autoscaler];
        for object in kinds.into_iter().flat_map(|kind| self.within("", kind)).map(|id| self.object(id)) {
            // The apiserver stores a hook whatever Service it names, and one such hook must not stop a whole cluster's run.
            let called: Vec<_> = Hook::all_in(object).filter(|_| !object.is_live()).filter_map(Hook::service).collect();
            let pod = Workload(object.0).pod();
            let mut labels = (called.iter().flat_map(|it| [&*it.namespace, &*it.name]))
                .chain(pod.every_container().flat_map(|it| it.ports().map(|port| port.name()).chain([it.name()])))
                .chain(pod.volumes().map(|it| it.name()))
                .chain([object.namespace()])
                .chain((object.kind() == Some(Service)).then(|| object.name()));
            let own = Some(object.name()).filter(|name| !name.is_empty() && !is_dns_subdomain(name));
            if let Some(name) = own.or_else(|| labels.find(|name| !name.is_empty() && !is_dns_label(name))) {
                return Err(format!("{object}: Kubernetes would refuse the name {name:?}"));
            }
        }
        Ok(())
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
