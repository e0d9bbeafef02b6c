//! A Secret, and cert-manager's Certificate, which makes one. Of its values, only certificates leave this file.

use serde_json::Value;

use super::value::{bytes, text, texts, views};
use crate::sidecar::tls::Chains;

views! {
    Secret;
    IssuedCertificate;
}

/// What a key of a Secret holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    /// Nothing yet, or the input does not show.
    Unknown,
    Pem,
    Other,
}

impl<'v> Secret<'v> {
    /// Its `type`, as in `kubernetes.io/tls`.
    pub fn secret_type(self) -> &'v str {
        text(self.0, "/type")
    }

    pub fn keys(self) -> impl Iterator<Item = (&'v str, Content)> {
        self.values().map(|(key, value)| (key, content(&value)))
    }

    pub fn certificates(self) -> Chains {
        Chains::read(self.values().map(|(_, value)| value))
    }

    pub fn has_private_key(self) -> bool {
        self.values().any(|(_, value)| memchr::memmem::find(&value, b"PRIVATE KEY-----").is_some())
    }

    fn values(self) -> impl Iterator<Item = (&'v str, Vec<u8>)> {
        let entries = move |field| self.0.get(field).and_then(Value::as_object).into_iter().flatten();
        let encoded = entries("data").map(|(key, value)| (&**key, bytes(value, "")));
        encoded.chain(entries("stringData").map(|(key, value)| (&**key, text(value, "").into())))
    }
}

fn content(bytes: &[u8]) -> Content {
    match memchr::memmem::find(bytes, b"-----BEGIN ") {
        Some(_) => Content::Pem,
        None if bytes.trim_ascii().is_empty() => Content::Unknown,
        None => Content::Other,
    }
}

impl<'v> IssuedCertificate<'v> {
    /// The Secret that it is written to.
    pub fn secret(self) -> &'v str {
        text(self.0, "/spec/secretName")
    }

    pub fn is_ca(self) -> bool {
        self.0.pointer("/spec/isCA").is_some_and(|is_ca| is_ca == true)
    }

    pub fn hosts(self) -> impl Iterator<Item = &'v str> {
        texts(self.0, "/spec/dnsNames")
    }
}
