//! What a webhook's mounts are known to hold, and who can read it.

use serde_json::Value;

use super::names::file_name;
use crate::inject::Plan;
use crate::inject::object::{self, POD, at, list, text};

/// The kubelet writes these from objects in the cluster, so any pod can have the same.
const KUBELET_SOURCES: [&str; 3] = ["secret", "projected", "configMap"];

/// One of the webhook's mounts.
pub(super) struct Mounted<'v> {
    pub mount: &'v Value,
    pub volume: &'v Value,
    /// With no slash at its end.
    pub path: &'v str,
    /// The full paths of the files that are known to be there.
    pub files: Vec<String>,
}

/// Who can read a file.
#[derive(PartialEq, Eq)]
pub(super) enum Readers {
    /// Anyone, or the user that failopen will run as.
    Us,
    RootGroup,
    Root,
    /// Whichever user the webhook's image names.
    Unknown,
}

impl<'v> Mounted<'v> {
    pub fn new(plan: &Plan<'_>, workload: &'v Value, mount: &'v Value) -> Option<Self> {
        let volume =
            list(at(workload, POD), "/volumes").iter().find(|volume| at(volume, "/name") == at(mount, "/name"))?;
        let path = text(mount, "/mountPath").trim_end_matches('/');
        let names = secrets(volume).flat_map(|secret| match list(secret, "/items") {
            [] => {
                let name = secret.get("secretName").or(secret.get("name")).and_then(Value::as_str);
                secret_keys(plan, workload, name.unwrap_or_default())
            }
            items => items.iter().map(|item| text(item, "/path").to_owned()).collect(),
        });
        Some(Self { mount, volume, path, files: names.map(|name| format!("{path}/{name}")).collect() })
    }

    pub fn holds(&self, file: &str) -> bool {
        file.strip_prefix(self.path).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub fn is_directory(&self, path: &str) -> bool {
        path.trim_end_matches('/') == self.path && text(self.mount, "/subPath").is_empty()
    }

    pub fn read_only(&self) -> Value {
        let mut mount = self.mount.clone();
        object::set(&mut mount, "readOnly", true);
        object::set(&mut mount, "mountPropagation", Value::Null);
        mount
    }

    pub fn readers(&self, file: &str, container: &Value, pod: &Value) -> Readers {
        let user = [container, pod].into_iter().find_map(|owner| at(owner, "/securityContext/runAsUser").as_u64());
        match self.mode(file) {
            // With an fsGroup, the kubelet lets that group read, and puts every container in it.
            Some(mode) if mode & 0o004 != 0 || !at(pod, "/securityContext/fsGroup").is_null() => Readers::Us,
            Some(mode) if mode & 0o040 != 0 => Readers::RootGroup,
            Some(_) => Readers::Root,
            None if self.volume.get("hostPath").is_some() || user == Some(0) => Readers::Root,
            None if user.is_none() => Readers::Unknown,
            None => Readers::Us,
        }
    }

    /// `None` unless the kubelet writes the file, from a Secret.
    fn mode(&self, file: &str) -> Option<u64> {
        let source = KUBELET_SOURCES.into_iter().find_map(|sort| self.volume.get(sort))?;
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
pub(super) fn secret_keys(plan: &Plan<'_>, near: &Value, name: &str) -> Vec<String> {
    if plan.beside(near, &["Certificate"]).any(|(_, certificate)| text(certificate, "/spec/secretName") == name) {
        return ["tls.crt", "tls.key", "ca.crt"].map(str::to_owned).into();
    }
    let secrets = plan.beside(near, &["Secret"]).filter(|(_, secret)| object::name(secret) == name);
    let maps = secrets.flat_map(|(_, secret)| ["data", "stringData"].map(|field| secret.get(field))).flatten();
    maps.filter_map(Value::as_object).flat_map(|map| map.keys().cloned()).collect()
}

pub(in crate::inject) fn is_from_the_kubelet(volume: &Value) -> bool {
    KUBELET_SOURCES.iter().any(|sort| volume.get(sort).is_some())
}
