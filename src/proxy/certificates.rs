//! The TLS files: read at start, polled for changes, and replaced only by a set that works.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use tokio_rustls::rustls::ClientConfig;

use crate::config::{Pair, Settings, TlsFiles};
use crate::telemetry::Metrics;
use crate::tls::{self, Authority, Identity, Serving};

pub(super) struct Certificates {
    /// With no certificate, the caller can still talk TLS to the webhook itself, unless that would skip a check.
    pub may_splice: bool,
    files: TlsFiles,
    metrics: Arc<Metrics>,
    /// What the files held when they were last read. The kubelet swaps a symlink, so times and inodes mislead.
    seen: Mutex<Vec<Option<Vec<u8>>>>,
    server: RwLock<Option<Arc<Serving>>>,
    client: RwLock<Option<Arc<ClientConfig>>>,
}

impl Certificates {
    /// Some webhooks make their files after they start. But beside a good serving pair, a bad file is a mistake.
    pub fn load(settings: &Settings, metrics: Arc<Metrics>) -> Result<Self, Vec<String>> {
        let files = settings.tls.clone();
        let may_splice = settings.upstream.tls && files.client_ca.is_none();
        let seen = Mutex::new(snapshot(&files));
        let this = Self { may_splice, files, metrics, seen, server: RwLock::default(), client: RwLock::default() };
        let errors = this.rebuild();
        match this.serving_pair() {
            _ if errors.is_empty() => {}
            Ok(_) => return Err(errors),
            Err(error) if may_splice => {
                tracing::warn!(error, "no certificate yet: splicing TCP to the webhook, unjudged")
            }
            Err(error) => tracing::warn!(
                error,
                "no certificate yet: closing connections, since FAILOPEN_CLIENT_CA or plain http rules out a splice"
            ),
        }
        Ok(this)
    }

    /// The configuration to accept with, once both sides have one.
    pub fn current(&self) -> Option<Arc<Serving>> {
        self.client().and(self.server.read().unwrap_or_else(PoisonError::into_inner).clone())
    }

    pub fn client(&self) -> Option<Arc<ClientConfig>> {
        self.client.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn reload(&self) {
        let now = snapshot(&self.files);
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        if *seen == now {
            return;
        }
        *seen = now;
        let errors = self.rebuild();
        if errors.is_empty() {
            return tracing::info!(expires = self.metrics.certificate_expiry.get(), "loaded the TLS files");
        }
        self.metrics.reload_failures.inc();
        tracing::warn!(
            error = errors.join("; "),
            "the TLS files changed and are unusable; keeping what was there before"
        );
    }

    /// Replaces each side whose files work, and returns what is wrong with the rest.
    fn rebuild(&self) -> Vec<String> {
        let server = self.serving_pair().and_then(|identity| {
            let expires = identity.expires;
            let config = Serving::new(identity, authority("CLIENT_CA", self.files.client_ca.as_deref())?)?;
            *self.server.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(config));
            self.metrics.certificate_expiry.set(expires);
            Ok(())
        });
        let client = authority("UPSTREAM_CA", self.files.upstream_ca.as_deref()).and_then(|authority| {
            let identity = self.files.upstream_pair.as_ref().map(|pair| identity("UPSTREAM", pair)).transpose()?;
            *self.client.write().unwrap_or_else(PoisonError::into_inner) =
                Some(tls::client_config(authority, identity)?);
            Ok(())
        });
        self.metrics.splicing.set((self.may_splice && self.current().is_none()).into());
        server.err().into_iter().chain(client.err()).collect()
    }

    fn serving_pair(&self) -> Result<Identity, String> {
        identity("TLS", &self.files.serving)
    }
}

fn snapshot(files: &TlsFiles) -> Vec<Option<Vec<u8>>> {
    let pairs = [Some(&files.serving), files.upstream_pair.as_ref()]
        .into_iter()
        .flatten()
        .flat_map(|pair| [&pair.cert, &pair.key]);
    pairs.chain(&files.client_ca).chain(&files.upstream_ca).map(|path| std::fs::read(path).ok()).collect()
}

fn identity(side: &str, pair: &Pair) -> Result<Identity, String> {
    let (cert, key) = (read(&format!("{side}_CERT"), &pair.cert)?, read(&format!("{side}_KEY"), &pair.key)?);
    Identity::from_pem(&cert, &key).map_err(|error| format!("FAILOPEN_{side}_CERT and FAILOPEN_{side}_KEY: {error}"))
}

fn authority(setting: &str, path: Option<&Path>) -> Result<Option<Authority>, String> {
    let parse = |path: &Path| {
        Authority::from_pem(&read(setting, path)?)
            .map_err(|error| format!("FAILOPEN_{setting}: {}: {error}", path.display()))
    };
    path.map(parse).transpose()
}

fn read(setting: &str, path: &Path) -> Result<Vec<u8>, String> {
    std::fs::read(path).map_err(|error| format!("FAILOPEN_{setting}: {}: {error}", path.display()))
}
