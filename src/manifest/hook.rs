//! One entry of a webhook configuration. These are read, and never edited.

use serde_json::Value;

use super::object::Object;
use super::service::ServiceName;
use super::value::{at, list, port, text};
use crate::config::values::Origin;

#[derive(Clone, Copy)]
pub(crate) struct Webhook<'v> {
    pub configuration: Object<'v>,
    entry: &'v Value,
}

impl<'v> Webhook<'v> {
    pub fn all_in(configuration: Object<'v>) -> impl Iterator<Item = Self> {
        list(configuration.0, "/webhooks").map(move |entry| Self { configuration, entry })
    }

    pub fn name(self) -> &'v str {
        text(self.entry, "/name")
    }

    pub fn is_mutating(self) -> bool {
        self.configuration.kind_name().starts_with("Mutating")
    }

    pub fn ignores(self) -> bool {
        text(self.entry, "/failurePolicy") == "Ignore"
    }

    pub fn timeout_seconds(self) -> u64 {
        at(self.entry, "/timeoutSeconds").as_u64().unwrap_or(10)
    }

    /// `None` for a URL outside the cluster. A URL can name a Service too, and so share its port.
    pub fn service(self) -> Option<ServiceName> {
        let named = |namespace: &str, name: &str, port| {
            Some(ServiceName { namespace: namespace.to_owned(), name: name.to_owned(), port: Some(port) })
        };
        if let Some(service) = self.service_reference() {
            return named(text(service, "/namespace"), text(service, "/name"), port(service, "/port").unwrap_or(443));
        }
        let origin = Origin::parse(self.url().0).ok()?;
        match origin.host.split('.').collect::<Vec<_>>()[..] {
            [name, namespace, "svc", ..] => named(namespace, name, origin.port),
            _ => None,
        }
    }

    /// As the apiserver sends it, with no slash at the end.
    pub fn path(self) -> String {
        let path = self.service_reference().map_or(self.url().1, |service| text(service, "/path"));
        format!("/{}", path.trim_matches('/'))
    }

    /// With no rules, a hook matches nothing until its controller fills them in, and often its path too.
    pub fn has_rules(self) -> bool {
        list(self.entry, "/rules").len() > 0
    }

    fn service_reference(self) -> Option<&'v Value> {
        Some(at(self.entry, "/clientConfig/service")).filter(|service| service.is_object())
    }

    fn url(self) -> (&'v str, &'v str) {
        Origin::split(text(self.entry, "/clientConfig/url"))
    }
}
