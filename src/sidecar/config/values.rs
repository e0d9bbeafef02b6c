//! Values as people type them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use hyper::Uri;
use serde_json::Value;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

use crate::verdict::defaults::HOOK_PORT;
use crate::verdict::names::is_dns_label;
use crate::verdict::quantity::Quantity;

/// A host and a port to dial.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub tls: bool,
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
}

impl Origin {
    /// A URL as the text of its origin, and its path.
    pub fn split(url: &str) -> (&str, &str) {
        url.split_at(url.match_indices('/').nth(2).map_or(url.len(), |(at, _)| at))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        // The text is not repeated, since a URL can hold a password.
        let expected = || "must be https://host:port or http://host:port, with no path".to_owned();
        let uri: Uri = text.to_lowercase().parse().map_err(|_| expected())?;
        let (Some(scheme @ ("https" | "http")), Some(host), "/", None) =
            (uri.scheme_str(), uri.host(), uri.path(), uri.query())
        else {
            return Err(expected());
        };
        let port = match uri.authority().and_then(|authority| authority.as_str().strip_prefix(host)) {
            Some("") if scheme == "https" => 443,
            Some("") => 80,
            Some(_) => uri.port_u16().filter(|&port| port != 0).ok_or("the port must be 1 to 65535")?,
            None => return Err(expected()),
        };
        let host =
            Some(host.trim_matches(['[', ']']).to_owned()).filter(|host| !host.is_empty()).ok_or_else(expected)?;
        Ok(Self { tls: scheme == "https", host, port })
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    pub fn authority(&self) -> String {
        if self.host.contains(':') {
            format!("[{}]:{}", self.host, self.port)
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }
}

/// An address to listen on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Listen {
    /// `None` for every address.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

impl Listen {
    pub fn parse(text: &str) -> Result<Self, String> {
        let expected = || format!("{text:?} is not an address such as :19443, 127.0.0.1:19443 or [::1]:19443");
        let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
        let ip = match host.trim_matches(['[', ']']) {
            "" => None,
            name if name.eq_ignore_ascii_case("localhost") => Some([127, 0, 0, 1].into()),
            ip => Some(ip.parse().map_err(|_| expected())?),
        };
        Ok(Self { ip, port: port.parse().map_err(|_| expected())? })
    }

    /// Whether a connection to this address and port would reach the listener.
    pub fn covers(self, ip: Option<IpAddr>, port: u16) -> bool {
        let specific = |ip: Option<IpAddr>| ip.filter(|ip| !ip.is_unspecified());
        port != 0
            && port == self.port
            && specific(self.ip).zip(specific(ip)).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

/// A Kubernetes size, in any letter case: nobody means millibytes by `16m`.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let spelt = text.to_uppercase().replace(' ', "").replace('I', "i");
    let spelt = spelt.strip_suffix('K').map_or(spelt.clone(), |number| format!("{number}k"));
    let bytes =
        Quantity::parse(&spelt).and_then(Quantity::nanos).and_then(|nanos| usize::try_from(nanos / 1_000_000_000).ok());
    bytes.filter(|&bytes| bytes > 0).ok_or_else(|| format!("{text:?} is not a size such as 512Ki or 16Mi"))
}

pub(crate) fn count(text: &str, most: usize) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("{text:?} is not a number from 1 to {most}"))
}

pub(crate) fn port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port != 0).ok_or_else(|| format!("{text:?} is not a port's number"))
}

pub(crate) fn boolean(text: &str) -> Result<bool, String> {
    match &*text.to_lowercase() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is not true or false")),
    }
}

pub(crate) fn log_filter(text: &str) -> Result<Targets, String> {
    let directives: Vec<_> =
        text.split(',').map(|part| part.trim().to_lowercase().replace("warning", "warn")).collect();
    // tracing takes an unknown word for a target, and so a misspelt level would silence the log.
    let meant =
        |part: &String| part.contains('=') || part.starts_with("failopen") || part.parse::<LevelFilter>().is_ok();
    let filter = directives.iter().all(meant).then(|| directives.join(",").parse().ok()).flatten();
    filter.ok_or_else(|| format!("{text:?} is not a level such as info, or a filter such as warn,failopen=debug"))
}

// A Service, as an operator or a hook names it.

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_kubernetes() {
        for (text, bytes) in
            [("16Mi", 16 << 20), ("16mi", 16 << 20), ("1K", 1000), ("2m", 2_000_000), ("1e3", 1000), ("512", 512)]
        {
            assert_eq!(size(text), Ok(bytes));
        }
        assert!(["0", "-1Mi", "lots", "16MB"].iter().all(|text| size(text).is_err()));
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        assert_eq!(Origin::parse("HTTPS://[::1]:9443/").unwrap().authority(), "[::1]:9443");
        assert_eq!(Origin::parse("https://hook.shop.svc").unwrap().port, 443);
        for text in
            ["localhost:9443", "https://h:1/mutate", "https://h:99999", "https://u:p@h:1", "ftp://h:1", "https://:1"]
        {
            assert!(Origin::parse(text).is_err(), "{text}");
        }
    }
}
