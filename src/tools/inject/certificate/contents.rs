//! What the input shows of a Secret's contents.

use super::names::{is_cert, is_credential, is_key, pair_among};
use super::server::WebhookServer;
use crate::tools::manifest::{Content, IssuedCertificate, Kind, Secret};

#[derive(Default)]
pub(super) struct Contents<'m> {
    /// The input has the Secret, or a Certificate that makes it.
    pub is_made: bool,
    pub issued: Option<IssuedCertificate<'m>>,
    /// The keys that the Secret is made with.
    keys: Vec<(&'m str, Content)>,
    /// The keys that the pod takes variables from.
    read_keys: Vec<&'m str>,
    sort: &'m str,
}

impl<'m> Contents<'m> {
    pub fn of(webhook: &WebhookServer<'m>, name: &str) -> Self {
        let (all, pod) = (webhook.manifests, webhook.pod());
        let certificates = all.beside(webhook.workload, Kind::Certificate).into_iter();
        let issued = certificates.map(|id| IssuedCertificate(all.object(id).0)).find(|it| it.secret() == name);
        if issued.is_some() {
            let keys = ["tls.crt", "tls.key", "ca.crt"].map(|key| (key, Content::Pem)).into();
            return Self { is_made: true, issued, keys, ..Self::default() };
        }
        let secrets = all.named(all.object(webhook.workload).namespace(), Kind::Secret, name);
        let secret = secrets.first().map(|&id| Secret(all.object(id).0));
        let pulls = pod.has_pull_secret(name).then_some("kubernetes.io/dockerconfigjson");
        Self {
            is_made: secret.is_some(),
            issued,
            keys: secret.into_iter().flat_map(Secret::keys).collect(),
            read_keys: pod.containers().flat_map(|container| container.keys_read_from(name)).collect(),
            sort: pulls.or(secret.map(Secret::sort)).unwrap_or_default(),
        }
    }

    pub fn keys(&self) -> Vec<String> {
        self.keys.iter().map(|(key, _)| (*key).to_owned()).collect()
    }

    /// A key, or a type, which shows that it holds a password, a token or the like.
    pub fn credential(&self) -> Option<String> {
        if self.sort.starts_with("kubernetes.io/") && self.sort != "kubernetes.io/tls" {
            return Some(format!("it is of type {}", self.sort));
        }
        let unread = self.keys.iter().filter(|(_, content)| *content != Content::Pem).map(|(key, _)| key);
        unread.chain(&self.read_keys).find(|key| is_credential(key)).map(|key| format!("it has the key {key}"))
    }

    /// Whether it has something in it, and nothing that could be a certificate.
    pub fn lacks_certificate(&self) -> bool {
        let could_be = |&(key, content): &(&str, Content)| {
            content == Content::Pem || is_cert(&key.to_lowercase()) || key.ends_with(".pem")
        };
        let is_filled = self.keys.iter().any(|(_, content)| *content == Content::Other) || self.credential().is_some();
        is_filled && !self.keys.iter().any(could_be)
    }

    /// Whether it has keys, and no private key among them, as a bundle of CAs to trust does.
    pub fn lacks_private_key(&self) -> bool {
        let is_filled = self.keys.iter().any(|(_, content)| *content != Content::Unknown);
        is_filled && !self.keys.iter().any(|(key, _)| is_key(&key.to_lowercase()))
    }

    /// The keys of its certificate and of its private key.
    pub fn pair(&self) -> Option<(String, String)> {
        pair_among(&self.keys().into_iter().filter(|key| !is_credential(key)).collect::<Vec<_>>())
    }
}
