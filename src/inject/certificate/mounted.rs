//! What a webhook's mounts are known to hold, and who can read it.

use serde_json::Value;

use super::names::file_name;
use crate::manifest::value::set;
use crate::manifest::{Container, Id, Kind, Manifests, Mount, Pod, Volume};

/// One of the webhook's mounts.
pub(super) struct Mounted<'v> {
    pub mount: Mount<'v>,
    pub volume: Volume<'v>,
    /// The mount path, with no slash at its end.
    pub path: &'v str,
    /// The full paths of the files that are known to be there.
    pub files: Vec<String>,
    /// The volume's Secret, if that is optional and nothing in the input makes it.
    pub absent_secret: Option<&'v str>,
}

/// Who can read a file.
#[derive(PartialEq, Eq)]
pub(super) enum Readers {
    /// Anyone can read it, or the user that failopen will run as can.
    Us,
    RootGroup,
    Root,
    /// Only its owner can, who is whichever user the webhook's image names.
    Unknown,
}

impl<'v> Mounted<'v> {
    pub fn new(manifests: &'v Manifests, workload: Id, mount: Mount<'v>) -> Option<Self> {
        let (volume, path) = (manifests.workload(workload).pod().volume(mount.name())?, mount.path());
        let names = volume.secrets().flat_map(|secret| match secret.items().next() {
            None => secret_keys(manifests, workload, secret.name()).unwrap_or_default(),
            Some(_) => secret.items().map(|(path, _)| path.to_owned()).collect(),
        });
        let mut optional = volume.secrets().filter(|secret| secret.is_optional()).map(|secret| secret.name());
        let absent_secret = optional.find(|name| secret_keys(manifests, workload, name).is_none());
        Some(Self { mount, volume, path, files: names.map(|name| format!("{path}/{name}")).collect(), absent_secret })
    }

    pub fn holds(&self, file: &str) -> bool {
        file.strip_prefix(self.path).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub fn is_directory(&self, path: &str) -> bool {
        path.trim_end_matches('/') == self.path && self.mount.sub_path().is_empty()
    }

    pub fn read_only(&self) -> Value {
        let mut mount = self.mount.0.clone();
        set(&mut mount, "readOnly", true);
        set(&mut mount, "mountPropagation", Value::Null);
        mount
    }

    pub fn readers(&self, file: &str, container: Container<'_>, pod: Pod<'_>) -> Readers {
        let user = pod.id_of(container, "runAsUser");
        match self.mode(file) {
            // With an fsGroup, the kubelet lets that group read, and puts every container in it.
            Some(mode) if mode & 0o004 != 0 || pod.security().id("fsGroup").is_some() => Readers::Us,
            Some(mode) if mode & 0o040 != 0 => Readers::RootGroup,
            Some(_) => Readers::Root,
            None if self.volume.is("hostPath") || user == Some(0) => Readers::Root,
            None if user.is_none() => Readers::Unknown,
            None => Readers::Us,
        }
    }

    /// A file's permission bits, which are known only if the kubelet writes it.
    fn mode(&self, file: &str) -> Option<u64> {
        let name = Some(self.mount.sub_path()).filter(|name| !name.is_empty()).unwrap_or(file_name(file));
        let item = self.volume.secrets().flat_map(|secret| secret.items()).find(|(path, _)| file_name(path) == name);
        item.and_then(|(_, mode)| mode).or(self.volume.default_mode())
    }
}

/// The keys of a Secret, as far as the input tells. `None` if nothing there makes it.
pub(super) fn secret_keys(manifests: &Manifests, near: Id, name: &str) -> Option<Vec<String>> {
    let mut certificates = manifests.beside(near, Kind::Certificate).into_iter();
    if certificates.any(|certificate| manifests.object(certificate).issued_secret() == name) {
        return Some(["tls.crt", "tls.key", "ca.crt"].map(str::to_owned).into());
    }
    let secret = *manifests.named(manifests.object(near).namespace(), Kind::Secret, name).first()?;
    Some(manifests.object(secret).data_keys().map(str::to_owned).collect())
}
