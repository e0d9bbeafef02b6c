//! Finds the certificate and key that a webhook serves with, and a user that can read them.

use serde_json::{Value, json};

use super::object::{self, POD, at, describe, free_name, list, text};
use super::options::{Options, TlsSecret};
use super::{Plan, Result};

const OWN_DIRECTORY: &str = "/etc/failopen/tls";
/// Where controller-runtime looks unless it is told otherwise.
const USUAL_DIRECTORY: &str = "/tmp/k8s-webhook-server/serving-certs";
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

/// One of the webhook's mounts.
struct Mounted<'v> {
    mount: &'v Value,
    volume: &'v Value,
    /// With no slash at its end.
    path: &'v str,
    /// The full paths of the files that are known to be there.
    files: Vec<String>,
}

fn reuse(plan: &Plan<'_>, workload: &Value, container: &Value, options: &Options) -> Result<Certificate> {
    let pod = at(workload, POD);
    let mounted: Vec<_> =
        list(container, "/volumeMounts").iter().filter_map(|mount| Mounted::new(plan, workload, mount)).collect();
    let holder =
        |file: &str| mounted.iter().filter(|mounted| mounted.holds(file)).max_by_key(|mounted| mounted.path.len());
    let settings: Vec<_> = object::settings(container).into_iter().filter(|(name, _)| !is_for_others(name)).collect();

    let given = options.settings.get("TLS_CERT").cloned().zip(options.settings.get("TLS_KEY").cloned());
    let (cert, key) = match given.or_else(|| named_files(&settings, &mounted)) {
        Some(pair) => pair,
        None => likeliest(&settings, &mounted)?,
    };
    let (Some(cert_holder), Some(key_holder)) = (holder(&cert), holder(&key)) else {
        return Err(format!("its certificate is in no volume; if it is in a Secret, {USE_THE_FLAG}"));
    };
    let mut holders = vec![cert_holder, key_holder];
    holders.dedup_by_key(|holder| holder.path);

    let user = [container, pod].into_iter().find_map(|owner| at(owner, "/securityContext/runAsUser").as_u64());
    let only_root = || Err(format!("only root can read its key; set an fsGroup, or {USE_THE_FLAG}"));
    let (mut needs_root_group, mut caveat) = (false, None);
    for (holder, file) in [(cert_holder, &cert), (key_holder, &key)] {
        match holder.mode(file) {
            // With an fsGroup, the kubelet lets that group read, and puts every container in it.
            Some(mode) if mode & 0o004 != 0 || !at(pod, "/securityContext/fsGroup").is_null() => {}
            Some(mode) if mode & 0o040 != 0 => needs_root_group = true,
            Some(_) => return only_root(),
            None if holder.volume.get("hostPath").is_some() || user == Some(0) => return only_root(),
            None if user.is_none() => {
                caveat = Some("failopen may be unable to read a key written at run time: set runAsUser on the webhook")
            }
            None => {}
        }
    }
    let read_only = |holder: &&Mounted<'_>| {
        let mut mount = holder.mount.clone();
        object::set(&mut mount, "readOnly", true);
        object::set(&mut mount, "mountPropagation", Value::Null);
        mount
    };
    if holders.iter().any(|holder| holder.mount.get("subPathExpr").is_some()) {
        return Err(format!("its certificate is mounted with subPathExpr; {USE_THE_FLAG}"));
    }
    Ok(Certificate {
        ca: cert_holder.files.iter().find(|file| is_ca(file)).cloned(),
        mounts: holders.iter().map(read_only).collect(),
        volumes: holders.iter().map(|holder| holder.volume.clone()).collect(),
        cert,
        key,
        needs_root_group,
        caveat,
    })
}

/// Files that the arguments name in full.
fn named_files(settings: &[(String, &str)], mounted: &[Mounted<'_>]) -> Option<(String, String)> {
    let is_directory =
        |name: &str, path: &str| name.contains("dir") || mounted.iter().any(|mounted| mounted.is_directory(path));
    let mut files: Vec<_> = settings
        .iter()
        .filter(|(name, path)| path.starts_with('/') && !is_directory(name, path) && !is_ca(path))
        .collect();
    files.sort_by_key(|(name, path)| {
        (!mounted.iter().any(|mounted| mounted.holds(path)), !name.contains("webhook"), !name.contains("tls"))
    });
    let words = |(name, path): &(String, &str)| format!("{name} {}", file_name(path).to_lowercase());
    let cert = files.iter().find(|file| is_cert(&words(file)))?;
    let keys = || files.iter().filter(|file| is_key(&words(file)));
    let directory = |path: &str| path.strip_suffix(file_name(path)).map(str::to_owned);
    let key = keys().find(|key| directory(key.1) == directory(cert.1)).or(keys().next())?;
    Some((cert.1.to_owned(), key.1.to_owned()))
}

/// The pair in the mount that looks most like the one with the serving certificate.
fn likeliest(settings: &[(String, &str)], mounted: &[Mounted<'_>]) -> Result<(String, String)> {
    let named_directory = |mounted: &Mounted<'_>| {
        let mut directories =
            settings.iter().filter(|(name, _)| suggests_tls(name)).map(|(_, path)| path.trim_end_matches('/'));
        directories.find(|path| mounted.holds(path) && !file_name(path).contains('.'))
    };
    let score = |mounted: &Mounted<'_>| {
        let words =
            format!("{} {} {}", text(mounted.mount, "/name"), mounted.path, text(mounted.volume, "/secret/secretName"))
                .to_lowercase();
        let has_pair = pair_among(&mounted.files).is_some();
        let is_wrong = mounted.volume.get("configMap").is_some() || (!has_pair && !mounted.files.is_empty());
        let signs = [
            (named_directory(mounted).is_some(), 8),
            (mounted.path == USUAL_DIRECTORY, 6),
            (has_pair, 2),
            (suggests_tls(&words), 2),
            (words.contains("webhook") || words.contains("serv"), 1),
            (is_for_others(&words), -4),
            (is_wrong, -20),
        ];
        signs.into_iter().filter(|(seen, _)| *seen).map(|(_, weight)| weight).sum::<i32>()
    };
    let subpath_files: Vec<_> = mounted
        .iter()
        .filter(|mounted| !mounted.is_directory(mounted.path))
        .map(|mounted| mounted.path.to_owned())
        .collect();
    if let Some(pair) = pair_among(&subpath_files) {
        return Ok(pair);
    }
    let top = mounted.iter().map(score).max().filter(|&top| top >= 2);
    let best = match mounted.iter().filter(|mounted| Some(score(mounted)) == top).collect::<Vec<_>>()[..] {
        [best] => best,
        [] => {
            return Err(format!(
                "no certificate volume found; if the webhook reads its Secret through the API, {USE_THE_FLAG}"
            ));
        }
        _ => return Err(format!("several volumes could hold the certificate; {USE_THE_FLAG}")),
    };
    let directory = named_directory(best).unwrap_or(best.path);
    let names_a_file = |(name, value): &&(String, &str)| {
        (name.contains("name")
            || name.contains("file")
            || [".crt", ".key", ".pem"].iter().any(|end| value.ends_with(end)))
            && !name.contains("secret")
            && !value.contains('/')
            && !value.starts_with('-')
    };
    let named = |is_it: fn(&str) -> bool| {
        settings
            .iter()
            .filter(names_a_file)
            .find(|(name, value)| is_it(name) && !value.is_empty())
            .map(|(_, file)| format!("{directory}/{file}"))
    };
    let (cert, key) =
        pair_among(&best.files).unwrap_or_else(|| (format!("{directory}/tls.crt"), format!("{directory}/tls.key")));
    Ok((named(is_cert).unwrap_or(cert), named(is_key).unwrap_or(key)))
}

impl<'v> Mounted<'v> {
    fn new(plan: &Plan<'_>, workload: &'v Value, mount: &'v Value) -> Option<Self> {
        let volume =
            list(at(workload, POD), "/volumes").iter().find(|volume| at(volume, "/name") == at(mount, "/name"))?;
        let path = text(mount, "/mountPath").trim_end_matches('/');
        let names = secrets(volume).flat_map(|secret| match list(secret, "/items") {
            [] => secret_keys(
                plan,
                workload,
                secret.get("secretName").or(secret.get("name")).and_then(Value::as_str).unwrap_or_default(),
            ),
            items => items.iter().map(|item| text(item, "/path").to_owned()).collect(),
        });
        Some(Self { mount, volume, path, files: names.map(|name| format!("{path}/{name}")).collect() })
    }

    fn holds(&self, file: &str) -> bool {
        file.strip_prefix(self.path).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    fn is_directory(&self, path: &str) -> bool {
        path.trim_end_matches('/') == self.path && text(self.mount, "/subPath").is_empty()
    }

    /// `None` unless the kubelet writes the file, from a Secret.
    fn mode(&self, file: &str) -> Option<u64> {
        let source = ["secret", "projected", "configMap"].into_iter().find_map(|sort| self.volume.get(sort))?;
        let name = Some(text(self.mount, "/subPath")).filter(|name| !name.is_empty()).unwrap_or(file_name(file));
        let item = secrets(self.volume)
            .flat_map(|secret| list(secret, "/items"))
            .find(|item| file_name(text(item, "/path")) == name);
        Some(item.and_then(|item| at(item, "/mode").as_u64()).or(at(source, "/defaultMode").as_u64()).unwrap_or(0o644))
    }
}

fn secrets(volume: &Value) -> impl Iterator<Item = &Value> {
    [volume].into_iter().chain(list(volume, "/projected/sources")).filter_map(|holder| holder.get("secret"))
}

/// The keys of a Secret, as far as the input tells.
fn secret_keys(plan: &Plan<'_>, near: &Value, name: &str) -> Vec<String> {
    if plan.beside(near, &["Certificate"]).any(|(_, certificate)| text(certificate, "/spec/secretName") == name) {
        return ["tls.crt", "tls.key", "ca.crt"].map(str::to_owned).into();
    }
    let secrets = plan.beside(near, &["Secret"]).filter(|(_, secret)| object::name(secret) == name);
    let maps = secrets.flat_map(|(_, secret)| ["data", "stringData"].map(|field| secret.get(field))).flatten();
    maps.filter_map(Value::as_object).flat_map(|map| map.keys().cloned()).collect()
}

fn pair_among(files: &[String]) -> Option<(String, String)> {
    let find = |usual: &str, is_it: fn(&str) -> bool| {
        let leaves = files.iter().filter(|file| !is_for_others(&file_name(file).to_lowercase()) && !is_of_ca(file));
        leaves
            .filter(|file| is_it(&file_name(file).to_lowercase()))
            .min_by_key(|file| file_name(file) != usual)
            .cloned()
    };
    find("tls.crt", |name| is_cert(name) || (name.ends_with(".pem") && !is_key(name))).zip(find("tls.key", is_key))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn suggests_tls(words: &str) -> bool {
    ["cert", "tls", "ssl", "pki"].iter().any(|word| words.contains(word))
}

fn is_for_others(words: &str) -> bool {
    let mut parts = words.split(|c: char| !c.is_ascii_alphanumeric());
    ["metric", "client", "etcd", "trust", "bundle"].iter().any(|word| words.contains(word))
        || parts.any(|part| matches!(part, "ca" | "cacert" | "cafile"))
}

fn is_key(words: &str) -> bool {
    words.contains("key")
}

fn is_cert(words: &str) -> bool {
    (words.contains("cert") || words.contains("crt")) && !is_key(words)
}

fn is_of_ca(path: &str) -> bool {
    let name = file_name(path).to_lowercase();
    name.starts_with("ca") || name.starts_with("root")
}

fn is_ca(path: &str) -> bool {
    is_of_ca(path) && !is_key(&file_name(path).to_lowercase())
}
