//! `--tls-secret` and `--ca-secret`: a Secret that failopen mounts for itself.

use serde_json::{Value, json};

use super::mounted::secret_keys;
use super::names::{is_ca, suggests_ca};
use super::source::Certificate;
use crate::inject::edit::free_name;
use crate::inject::options::{Options, Result, TlsSecret};
use crate::inject::plan::Plan;
use crate::manifest::value::set;
use crate::manifest::{Container, Id};

const LEAF_FOLDER: &str = "/etc/failopen/tls";
const CA_FOLDER: &str = "/etc/failopen/ca";

pub(super) fn mount(plan: &Plan<'_>, workload: Id, webhook: Container<'_>, options: &Options) -> Result<Certificate> {
    let mut certificate = Certificate::default();
    // Optional, since the webhook may have to start before it can make the Secret.
    let add_volume = |certificate: &mut Certificate, stem, folder, secret: &str, items: Option<Value>| {
        let mut source = json!({"secretName": secret, "optional": true});
        set(&mut source, "items", items);
        let pod = plan.manifests.workload(workload).pod();
        let name = free_name(stem, |name| pod.volume(name).is_some_and(|other| other.0.get("secret") != Some(&source)));
        certificate.mounts.push(json!({"name": name, "mountPath": folder, "readOnly": true}));
        certificate.volumes.push(json!({"name": name, "secret": source}));
    };
    if let Some(secret) = &options.tls_secret {
        let known = secret_keys(&plan.manifests, workload, &secret.name).unwrap_or_default();
        refuse_the_wrong_one(secret, &known, webhook, options)?;
        let ca = known.iter().find(|name| is_ca(name) && plan.request.standalone);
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
    if let Some(name) = &options.ca_secret {
        add_volume(&mut certificate, "failopen-ca", CA_FOLDER, name, None);
        certificate.use_folder("TLS_CA_DIR", CA_FOLDER);
        certificate.caveats.push(format!(
            "--ca-secret hands failopen the private key of the CA in {name}. Whoever controls that container can \
             sign any certificate that this CA is trusted for"
        ));
    }
    Ok(certificate)
}

fn refuse_the_wrong_one(secret: &TlsSecret, known: &[String], webhook: Container<'_>, options: &Options) -> Result<()> {
    let name = &secret.name;
    if let Some((cert, key)) = &secret.keys {
        let absent = [cert, key].into_iter().find(|key| !known.is_empty() && !known.contains(key));
        return absent.map_or(Ok(()), |key| {
            Err(format!(
                "the Secret {name} has no key {key}, but {}; failopen finds the pair if you name none",
                known.join(", ")
            ))
        });
    }
    let is_named_as_ca = webhook.settings().iter().any(|setting| setting.value == name && suggests_ca(&setting.name));
    if (suggests_ca(name) || is_named_as_ca) && options.ca_secret.is_none() {
        return Err(format!(
            "the Secret {name} seems to hold a CA, and not the webhook's own certificate. If the webhook signs one \
             from it, give --ca-secret {name}; if it does serve this one, give --tls-secret {name}:CERT_KEY:KEY_KEY"
        ));
    }
    Ok(())
}
