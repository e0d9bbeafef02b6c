//! What the operator asks for. These are kept in the record, so that a later run need not repeat them.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::config::table::{self, PREFIX};
use crate::verdict::names::{is_config_key, is_dns_label, is_dns_subdomain};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Options {
    /// By name, less the prefix. An empty value takes back what an earlier run set.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_secret: Option<TlsSecret>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub native: bool,
}

impl Options {
    /// Takes `NAME=VALUE`, with or without the prefix.
    pub fn set(&mut self, assignment: &str) -> Result<(), String> {
        let (name, value) =
            assignment.split_once('=').ok_or_else(|| format!("--set {assignment:?} is not NAME=VALUE"))?;
        let name = name.trim().to_uppercase();
        let name = name.strip_prefix(PREFIX).unwrap_or(&name);
        match name {
            _ if !table::is_known(name) => {
                Err(format!("--set {name:?} is not a setting; the nearest is {}", table::nearest(name)))
            }
            "LISTEN_ADDR" => Err("--set LISTEN_ADDR would leave the Service behind: use --port".to_owned()),
            _ if self.settings.insert(name.to_owned(), value.to_owned()).is_some_and(|other| other != value) => {
                Err(format!("{PREFIX}{name} is given twice"))
            }
            _ => Ok(()),
        }
    }

    /// Parses the settings as the server will, over `base`.
    pub(super) fn parse(&self, base: &[(&str, String)]) -> Result<Settings, Vec<String>> {
        Settings::parse(&|name| {
            let name = name.strip_prefix(PREFIX)?;
            let given = self.settings.get(name).filter(|value| !value.trim().is_empty());
            given.or(base.iter().find(|(key, _)| *key == name).map(|(_, value)| value)).cloned()
        })
    }

    /// Finds mistakes before any manifest is read.
    pub fn check(&self) -> Result<(), Vec<String>> {
        let base = [("UPSTREAM", "https://127.0.0.1:1"), ("TLS_CERT", "-"), ("TLS_KEY", "-"), ("LISTEN_ADDR", ":0")];
        self.parse(&base.map(|(name, value)| (name, value.to_owned()))).map(drop)
    }

    pub(super) fn over(&self, earlier: Option<&Self>) -> Self {
        let earlier = earlier.cloned().unwrap_or_default();
        let mut settings = earlier.settings;
        settings.extend(self.settings.clone());
        settings.retain(|_, value| !value.trim().is_empty());
        let tls_secret = self.tls_secret.clone().or(earlier.tls_secret);
        Self { settings, port: self.port.or(earlier.port), tls_secret, native: self.native || earlier.native }
    }
}

/// `NAME[:CERT_KEY:KEY_KEY]`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TlsSecret {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<(String, String)>,
}

impl FromStr for TlsSecret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split(':').collect::<Vec<_>>()[..] {
            [name] if is_dns_subdomain(name) => Ok(Self { name: name.to_owned(), keys: None }),
            [name, cert, key] if is_dns_subdomain(name) && is_config_key(cert) && is_config_key(key) => {
                Ok(Self { name: name.to_owned(), keys: Some((cert.to_owned(), key.to_owned())) })
            }
            _ => Err("give a Secret's name, or NAME:CERT_KEY:KEY_KEY"),
        }
    }
}

/// `[NAMESPACE/]NAME[:PORT]`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct ServiceName {
    /// Empty for any.
    pub namespace: String,
    pub name: String,
    pub port: Option<u16>,
}

impl FromStr for ServiceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "give a Service as NAME, NAMESPACE/NAME or NAME:PORT";
        let (namespace, rest) = text.split_once('/').unwrap_or(("", text));
        let (name, port) = rest.split_once(':').map_or((rest, None), |(name, port)| (name, Some(port)));
        let port = port.map(str::parse).transpose().map_err(|_| EXPECTED)?;
        is_dns_label(name)
            .then(|| Self { namespace: namespace.to_owned(), name: name.to_owned(), port })
            .ok_or(EXPECTED)
    }
}
