//! The values of `--tls-secret` and `--ca-secret`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::refusal::Flag;
use crate::sidecar::config::ServiceName;
use crate::verdict::names::{is_config_key, is_dns_subdomain};

/// The Secrets that one failopen container mounts for itself.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Secrets {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_secret: Option<TlsSecret>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_secret: Option<String>,
}

/// `NAME[:CERT_KEY:KEY_KEY]`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct TlsSecret {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<(String, String)>,
}

/// One use of either flag.
#[derive(Clone)]
pub(crate) struct GivenSecret {
    /// The Service that it is for, if it names one.
    pub service: Option<ServiceName>,
    /// The flag as it was typed.
    pub flag: Flag,
    pub(super) secrets: Secrets,
}

impl Secrets {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tls_secret.iter().map(|secret| secret.name.as_str()).chain(self.ca_secret.as_deref())
    }

    /// As they would be typed.
    pub fn flags(&self) -> impl Iterator<Item = String> {
        let leaf = self.tls_secret.iter().map(|secret| format!("--tls-secret {secret}"));
        leaf.chain(self.ca_secret.iter().map(|name| format!("--ca-secret {name}")))
    }
}

impl fmt::Display for TlsSecret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name)?;
        self.keys.as_ref().map_or(Ok(()), |(cert, key)| write!(out, ":{cert}:{key}"))
    }
}

impl GivenSecret {
    /// Parses `[SERVICE=]NAME[:CERT_KEY:KEY_KEY]`.
    pub fn leaf(text: &str) -> Result<Self, &'static str> {
        let (service, rest) = split_service(text)?;
        let (name, keys) = match rest.split(':').collect::<Vec<_>>()[..] {
            [name] if is_dns_subdomain(name) => (name, None),
            [name, cert, key] if is_dns_subdomain(name) && is_config_key(cert) && is_config_key(key) => {
                (name, Some((cert.to_owned(), key.to_owned())))
            }
            _ => return Err("give a Secret's name, or NAME:CERT_KEY:KEY_KEY"),
        };
        let secrets = Secrets { tls_secret: Some(TlsSecret { name: name.to_owned(), keys }), ca_secret: None };
        Ok(Self { service, flag: Flag { name: "tls-secret".to_owned(), value: Some(text.to_owned()) }, secrets })
    }

    /// Parses `[SERVICE=]NAME`.
    pub fn ca(text: &str) -> Result<Self, &'static str> {
        let (service, name) = split_service(text)?;
        let secrets = Secrets { tls_secret: None, ca_secret: Some(object_name(name)?) };
        Ok(Self { service, flag: Flag { name: "ca-secret".to_owned(), value: Some(text.to_owned()) }, secrets })
    }
}

fn split_service(text: &str) -> Result<(Option<ServiceName>, &str), &'static str> {
    text.split_once('=').map_or(Ok((None, text)), |(service, rest)| Ok((Some(service.parse()?), rest)))
}

pub(crate) fn object_name(text: &str) -> Result<String, &'static str> {
    is_dns_subdomain(text).then(|| text.to_owned()).ok_or("this is not the name of an object")
}
