//! A Service, as an operator or a hook names it.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use super::values::Origin;
use crate::verdict::defaults::HOOK_PORT;
use crate::verdict::names::is_dns_label;

/// `[NAMESPACE/]NAME[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ServiceName {
    /// Empty if the Service may be in any namespace.
    pub namespace: String,
    pub name: String,
    pub port: Option<u16>,
}

impl ServiceName {
    /// The Service in a hook's `clientConfig`, and the path with no slash at either end. A URL can name a Service too.
    pub fn called_by(config: &Value) -> (Option<Self>, &str) {
        let text = |pointer| config.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let named = |namespace: &str, name: &str, port| {
            Some(Self { namespace: namespace.into(), name: name.into(), port: Some(port) })
        };
        if let Some(service) = config.get("service").filter(|service| service.is_object()) {
            let port = service
                .get("port")
                .and_then(Value::as_u64)
                .and_then(|port| port.try_into().ok())
                .filter(|&port| port != 0);
            return (
                named(text("/service/namespace"), text("/service/name"), port.unwrap_or(HOOK_PORT)),
                text("/service/path").trim_matches('/'),
            );
        }
        let (origin, path) = Origin::split(text("/url"));
        let service =
            Origin::parse(origin).ok().and_then(|origin| match origin.host.split('.').collect::<Vec<_>>()[..] {
                [name, namespace, "svc", ..] => named(namespace, name, origin.port),
                _ => None,
            });
        (service, path.trim_matches('/'))
    }

    pub fn port(&self) -> u16 {
        self.port.unwrap_or(HOOK_PORT)
    }

    pub fn without_port(&self) -> Self {
        Self { port: None, ..self.clone() }
    }

    /// The name by which the apiserver verifies it.
    pub fn host(&self) -> String {
        format!("{}.{}.svc", self.name, self.namespace)
    }

    /// Whether this names the Service that a hook calls, and its port or none.
    pub fn covers(&self, called: &Self) -> bool {
        (&self.namespace, &self.name) == (&called.namespace, &called.name)
            && (self.port.is_none() || self.port == called.port)
    }

    /// Parses `FAILOPEN_SERVICE`, in which the namespace is required.
    pub(super) fn parse_in_full(text: &str) -> Result<Self, String> {
        let parsed =
            text.to_lowercase().parse().ok().filter(|it: &Self| is_dns_label(&it.namespace) && it.port != Some(0));
        parsed.ok_or_else(|| format!("{text:?} is not NAMESPACE/NAME or NAMESPACE/NAME:PORT"))
    }
}

impl FromStr for ServiceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "give a Service as NAME, NAMESPACE/NAME or NAME:PORT";
        let (namespace, rest) = text.split_once('/').unwrap_or(("", text));
        let (name, port) = rest.split_once(':').map_or((rest, None), |(name, port)| (name, Some(port)));
        let port = port.map(str::parse).transpose().map_err(|_| EXPECTED)?;
        (is_dns_label(name) && (namespace.is_empty() || is_dns_label(namespace)))
            .then(|| Self { namespace: namespace.to_owned(), name: name.to_owned(), port })
            .ok_or(EXPECTED)
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(out, "{}{slash}{}", self.namespace, self.name)?;
        self.port.map_or(Ok(()), |port| write!(out, ":{port}"))
    }
}
