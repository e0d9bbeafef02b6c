//! One entry of a webhook configuration. These are read, and never edited.

use serde_json::Value;

use super::object::Object;
use super::value::{at, list, text};
use crate::config::ServiceName;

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

    /// `None` for a URL outside the cluster.
    pub fn service(self) -> Option<ServiceName> {
        ServiceName::called_by(at(self.entry, "/clientConfig")).0
    }

    /// As the apiserver sends it, with no slash at the end.
    pub fn path(self) -> String {
        format!("/{}", ServiceName::called_by(at(self.entry, "/clientConfig")).1)
    }

    /// With no rules, a hook matches nothing until its controller fills them in, and often its path too.
    pub fn has_rules(self) -> bool {
        list(self.entry, "/rules").len() > 0
    }
}
