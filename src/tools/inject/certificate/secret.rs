//! A Secret that failopen mounts for itself.

use serde_json::{Value, json};

use super::candidates;
use super::contents::Contents;
use super::names::{is_ca, is_credential, is_for_other_servers};
use super::server::WebhookServer;
use super::source::Certificate;
use super::trusted::Trust;
use crate::tools::inject::edit::free_name;
use crate::tools::inject::options::Options;
use crate::tools::inject::refusal::{Change, Flag, Refusal, Result};
use crate::tools::inject::secrets::{GivenSecret, Secrets, TlsSecret};
use crate::tools::manifest::value::set;

const LEAF_FOLDER: &str = "/etc/failopen/tls";
const CA_FOLDER: &str = "/etc/failopen/ca";

pub(super) fn mount(webhook: &WebhookServer<'_>, options: &Options, secrets: &Secrets, is_apart: bool) -> Certificate {
    let mut certificate = Certificate::default();
    // Optional, since the webhook may have to start before it can make the Secret.
    let add_volume = |certificate: &mut Certificate, stem, folder, secret: &str, items: Option<Value>| {
        let mut source = json!({"secretName": secret, "optional": true});
        set(&mut source, "items", items);
        let is_taken = |name: &str| webhook.pod().volume(name).is_some_and(|it| it.0.get("secret") != Some(&source));
        let name = free_name(stem, is_taken);
        certificate.mounts.push(json!({"name": name, "mountPath": folder, "readOnly": true}));
        certificate.volumes.push(json!({"name": name, "secret": source}));
    };
    if let Some(secret) = &secrets.tls_secret {
        let known = Contents::of(webhook, &secret.name).keys();
        let ca = known.iter().find(|name| is_ca(name) && is_apart);
        let items = secret.keys.as_ref().map(|(cert, key)| {
            let mut items: Vec<_> =
                [cert, key].into_iter().chain(ca).map(|key| json!({"key": key, "path": key})).collect();
            items.dedup();
            items.into()
        });
        add_volume(&mut certificate, "failopen-tls", LEAF_FOLDER, &secret.name, items);
        let names_files = options.setting("TLS_CERT").or(options.setting("TLS_KEY")).is_some();
        let path = |file: &String| format!("{LEAF_FOLDER}/{file}");
        match secret.keys.clone().or(names_files.then(|| ("tls.crt".into(), "tls.key".into()))) {
            Some((cert, key)) => certificate.use_pair(path(&cert), path(&key), ca.map(path)),
            None => certificate.use_folder("TLS_DIR", LEAF_FOLDER),
        }
    }
    if let Some(name) = &secrets.ca_secret {
        add_volume(&mut certificate, "failopen-ca", CA_FOLDER, name, None);
        certificate.use_folder("TLS_CA_DIR", CA_FOLDER);
    }
    certificate
}

/// What must hold, if nothing but the operator's word ties these Secrets to the webhook.
pub(super) fn doubt(webhook: &WebhookServer<'_>, secrets: &Secrets) -> Option<String> {
    let mounted = webhook.container.mounts().filter_map(|mount| webhook.pod().volume(mount.name()));
    let required: Vec<_> =
        mounted.flat_map(|it| it.secrets()).filter(|it| !it.is_optional()).map(|it| it.name()).collect();
    let trust = Trust::of(webhook);
    let is_tied = |name: &str| {
        candidates::is_stated(webhook, &trust, name) || (required.contains(&name) && !is_for_other_servers(name))
    };
    match (&secrets.tls_secret, &secrets.ca_secret) {
        _ if secrets.names().any(is_tied) => None,
        (_, Some(name)) => Some(format!("the Secret {name} holds the CA that signs the webhook's certificate")),
        (leaf, None) => Some(format!("the Secret {} holds the webhook's certificate", leaf.as_ref()?.name)),
    }
}

/// `given` is what this run typed, and is empty if the Secrets are an earlier run's. `scope` is `SERVICE=`, or nothing.
pub(super) fn refuse_the_wrong_one(
    webhook: &WebhookServer<'_>,
    secrets: &Secrets,
    given: &[&GivenSecret],
    scope: &str,
) -> Result<()> {
    let refuse = |flag: &str, reason: String, instead: Option<(&str, String)>| {
        let typed = given.iter().find(|it| it.flag.name == flag).map(|it| it.flag.clone());
        // A Secret that is given replaces an earlier run's, which then needs no taking back.
        let wrong = typed.or_else(|| instead.is_none().then(|| Flag::bare(flag))).map(Change::Remove);
        let right = instead.map(|(flag, secret)| Change::add_with(flag, format!("{scope}{secret}")));
        Err(Refusal::from(reason).cured_by(wrong.into_iter().chain(right)))
    };
    let holds_other = |name: &str, contents: &Contents<'_>| match contents.credential() {
        Some(sign) => format!("the Secret {name} holds a credential that failopen must not have: {sign}"),
        None => format!("the Secret {name} holds no certificate, but {}", contents.keys().join(", ")),
    };
    if let Some(name) = &secrets.ca_secret {
        let contents = Contents::of(webhook, name);
        if contents.credential().is_some() || contents.lacks_certificate() {
            return refuse("ca-secret", holds_other(name, &contents), None);
        }
    }
    let Some(TlsSecret { name, keys }) = &secrets.tls_secret else { return Ok(()) };
    let contents = Contents::of(webhook, name);
    let (known, mountable) = (contents.keys(), candidates::mountable(&contents, name));
    let instead = mountable.as_ref().map(|secret| ("tls-secret", secret.to_string()));
    let named_keys = || keys.iter().flat_map(|(cert, key)| [cert, key]);
    if let Some(key) = named_keys().find(|key| !known.is_empty() && !known.contains(key)) {
        return refuse("tls-secret", format!("the Secret {name} has no key {key}, but {}", known.join(", ")), instead);
    }
    let would_mount_credential =
        contents.credential().is_some() && (keys.is_none() || named_keys().any(|key| is_credential(key)));
    if would_mount_credential || (contents.lacks_certificate() && keys.is_none()) {
        return refuse("tls-secret", holds_other(name, &contents), instead);
    }
    if keys.is_none() && secrets.ca_secret.is_none() && candidates::is_ca(webhook, &Trust::of(webhook), name) {
        let reason = format!(
            "the Secret {name} seems to hold a CA, and not the webhook's own certificate. If it does serve this one, \
             give --tls-secret {scope}{name}:CERT_KEY:KEY_KEY. If it signs one from it, --ca-secret hands failopen \
             that CA's key"
        );
        return refuse("tls-secret", reason, Some(("ca-secret", name.clone())));
    }
    Ok(())
}
