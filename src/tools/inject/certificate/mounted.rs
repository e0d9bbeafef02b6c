//! What a webhook's mounts are known to hold, and who can read it.

use serde_json::Value;

use super::contents::Contents;
use super::names::file_name;
use super::server::WebhookServer;
use crate::tools::manifest::value::set;
use crate::tools::manifest::{Container, Mount, Pod, Volume};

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
    /// Its Secrets visibly hold something else.
    pub lacks_certificate: bool,
}

/// Who can read a file.
#[derive(PartialEq, Eq)]
pub(super) enum Readers {
    /// Anyone can read it, or the user that failopen will run as may be able to.
    Us,
    RootGroup,
    Root,
}

impl<'v> Mounted<'v> {
    pub fn all_of(webhook: &WebhookServer<'v>) -> Vec<Self> {
        webhook.container.mounts().filter_map(|mount| Self::new(webhook, mount)).collect()
    }

    fn new(webhook: &WebhookServer<'v>, mount: Mount<'v>) -> Option<Self> {
        let (volume, path) = (webhook.pod().volume(mount.name())?, mount.path());
        let secrets: Vec<_> = volume.secrets().map(|it| (it, Contents::of(webhook, it.name()))).collect();
        let names = secrets.iter().flat_map(|(secret, contents)| match secret.items().next() {
            None => contents.keys(),
            Some(_) => secret.items().map(|(path, _)| path.to_owned()).collect(),
        });
        let files = names.map(|name| format!("{path}/{name}")).collect();
        let absent = secrets.iter().find(|(secret, contents)| secret.is_optional() && !contents.is_made);
        let lacks_certificate = !secrets.is_empty() && secrets.iter().all(|(_, it)| it.lacks_certificate());
        Some(Self { mount, volume, path, files, absent_secret: absent.map(|(it, _)| it.name()), lacks_certificate })
    }

    /// The volume's Secret, if it has just one.
    pub fn secret(&self) -> Option<&'v str> {
        let mut secrets = self.volume.secrets();
        secrets.next().filter(|_| secrets.next().is_none()).map(|secret| secret.name())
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
