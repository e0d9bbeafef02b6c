//! Finds the certificate and key that a webhook serves with, and a user that can read them.

mod guess;
mod mounted;
mod names;

use serde_json::{Value, json};

use super::object::{POD, at, describe, free_name, list, text};
use super::options::{Options, TlsSecret};
use super::{Plan, Result};
pub(super) use mounted::is_from_the_kubelet;
use mounted::{Mounted, Readers, secret_keys};
use names::{is_ca, pair_among, suggests_tls};

const OWN_DIRECTORY: &str = "/etc/failopen/tls";
const USE_THE_FLAG: &str = "give --tls-secret NAME[:CERT_KEY:KEY_KEY]";

pub(super) struct Certificate {
    pub cert: String,
    pub key: String,
    /// The issuer's certificate, where it is known to lie beside them.
    pub ca: Option<String>,
    pub mounts: Vec<Value>,
    /// The volumes of those mounts.
    pub volumes: Vec<Value>,
    /// Only the group root can read the key.
    pub needs_root_group: bool,
    pub caveat: Option<&'static str>,
}

/// `container` is the webhook's.
pub(super) fn find(plan: &Plan<'_>, workload: &Value, container: &Value, options: &Options) -> Result<Certificate> {
    match &options.tls_secret {
        Some(secret) => Ok(own_volume(plan, workload, secret)),
        None => reuse(plan, workload, container, options)
            .map_err(|problem| format!("{}, container {}: {problem}", describe(workload), text(container, "/name"))),
    }
}

pub(super) fn looks_mounted(container: &Value) -> bool {
    list(container, "/volumeMounts")
        .iter()
        .any(|mount| suggests_tls(&format!("{} {}", text(mount, "/name"), text(mount, "/mountPath"))))
}

/// Optional, since the webhook may have to start before it can make the Secret. A CA's key there stays out of reach.
fn own_volume(plan: &Plan<'_>, workload: &Value, secret: &TlsSecret) -> Certificate {
    let known = secret_keys(plan, workload, &secret.name);
    let (cert, key) =
        secret.keys.clone().or_else(|| pair_among(&known)).unwrap_or(("tls.crt".into(), "tls.key".into()));
    let ca = known.iter().find(|name| is_ca(name) && plan.request.standalone);
    let mut items: Vec<_> = [&cert, &key].into_iter().chain(ca).map(|key| json!({"key": key, "path": key})).collect();
    items.dedup();
    let volume = json!({"secretName": secret.name, "optional": true, "items": items});
    let volumes = list(at(workload, POD), "/volumes");
    let name = free_name("failopen-tls", |name| {
        volumes.iter().any(|other| text(other, "/name") == name && *at(other, "/secret") != volume)
    });
    let path = |file: &String| format!("{OWN_DIRECTORY}/{file}");
    Certificate {
        cert: path(&cert),
        key: path(&key),
        ca: ca.map(path),
        mounts: vec![json!({"name": name, "mountPath": OWN_DIRECTORY, "readOnly": true})],
        volumes: vec![json!({"name": name, "secret": volume})],
        needs_root_group: false,
        caveat: None,
    }
}

fn reuse(plan: &Plan<'_>, workload: &Value, container: &Value, options: &Options) -> Result<Certificate> {
    let mounted: Vec<_> =
        list(container, "/volumeMounts").iter().filter_map(|mount| Mounted::new(plan, workload, mount)).collect();
    let given = options.settings.get("TLS_CERT").cloned().zip(options.settings.get("TLS_KEY").cloned());
    let (cert, key) = given.map_or_else(|| guess::pair(container, &mounted), Ok)?;

    let holder =
        |file: &str| mounted.iter().filter(|mounted| mounted.holds(file)).max_by_key(|mounted| mounted.path.len());
    let (Some(cert_holder), Some(key_holder)) = (holder(&cert), holder(&key)) else {
        return Err(format!("its certificate is in no volume; if it is in a Secret, {USE_THE_FLAG}"));
    };
    let pod = at(workload, POD);
    let readers = [cert_holder.readers(&cert, container, pod), key_holder.readers(&key, container, pod)];
    if readers.contains(&Readers::Root) {
        return Err(format!("only root can read its key; set an fsGroup, or {USE_THE_FLAG}"));
    }
    let mut holders = vec![cert_holder, key_holder];
    holders.dedup_by_key(|holder| holder.path);
    if holders.iter().any(|holder| holder.mount.get("subPathExpr").is_some()) {
        return Err(format!("its certificate is mounted with subPathExpr; {USE_THE_FLAG}"));
    }
    let unsure = "failopen may be unable to read a key written at run time: set runAsUser on the webhook";
    Ok(Certificate {
        ca: cert_holder.files.iter().find(|file| is_ca(file)).cloned(),
        mounts: holders.iter().map(|holder| holder.read_only()).collect(),
        volumes: holders.iter().map(|holder| holder.volume.clone()).collect(),
        cert,
        key,
        needs_root_group: readers.contains(&Readers::RootGroup),
        caveat: readers.contains(&Readers::Unknown).then_some(unsure),
    })
}
