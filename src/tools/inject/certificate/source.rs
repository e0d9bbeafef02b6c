//! Where failopen gets its certificate.

use serde_json::Value;

use crate::tools::inject::secrets::Secrets;
use crate::tools::manifest::Volume;

#[derive(Default)]
pub(in crate::tools::inject) struct Certificate {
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
    /// The Secrets that the operator named for it, and whether that was in an earlier run.
    pub secrets: Secrets,
    pub is_kept: bool,
    /// The webhook is told to read these very files, so they are no guess.
    pub(super) is_stated: bool,
    /// What must hold for the webhook's own volume to have its certificate, if the manifest does not show it.
    pub(super) doubt: Option<String>,
}

/// Why the webhook's own volume will not do.
pub(super) struct Unusable {
    pub problem: String,
    /// The Secret in that volume, which failopen could mount for itself.
    pub secret: Option<String>,
}

impl Unusable {
    pub fn new(problem: impl Into<String>, secret: Option<&str>) -> Self {
        Self { problem: problem.into(), secret: secret.map(str::to_owned) }
    }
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

    /// Whether the webhook is told to read these files, and cannot start without them.
    pub(super) fn is_sure(&self) -> bool {
        let mut secrets = self.volumes.iter().flat_map(|volume| Volume(volume).secrets());
        self.is_stated && self.doubt.is_none() && !secrets.any(|secret| secret.is_optional())
    }

    /// Where it comes from, for the report.
    pub fn describe(&self) -> String {
        match self.volumes.iter().flat_map(|volume| Volume(volume).secrets()).next() {
            Some(secret) => format!("the Secret {}", secret.name()),
            None => self.settings.first().map(|(_, path)| path.clone()).unwrap_or_default(),
        }
    }
}
