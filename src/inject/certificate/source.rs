//! Where failopen gets its certificate.

use serde_json::Value;

#[derive(Default)]
pub(in crate::inject) struct Certificate {
    /// The settings that name the files or their folder.
    pub settings: Vec<(&'static str, String)>,
    /// The file or folder to verify the webhook with, from another pod.
    pub trust: String,
    /// The file to trust holds only the webhook's own certificate, and not its CA.
    pub is_pinned: bool,
    pub mounts: Vec<Value>,
    /// The volumes of those mounts.
    pub volumes: Vec<Value>,
    /// Only the group root can read the key.
    pub needs_root_group: bool,
    pub caveats: Vec<String>,
}

impl Certificate {
    pub(super) fn use_folder(&mut self, setting: &'static str, folder: &str) {
        self.settings.push((setting, folder.to_owned()));
        (self.trust, self.is_pinned) = (folder.to_owned(), false);
    }

    pub(super) fn use_pair(&mut self, cert: String, key: String, ca: Option<String>) {
        (self.is_pinned, self.trust) = (ca.is_none(), ca.unwrap_or(cert.clone()));
        self.settings.extend([("TLS_CERT", cert), ("TLS_KEY", key)]);
    }

    pub fn place(&self) -> &str {
        self.settings.first().map_or("", |(_, path)| path)
    }
}
