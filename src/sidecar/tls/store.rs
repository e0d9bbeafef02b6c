//! The TLS files: read at start, polled for changes, and replaced only by a set that works.

use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};

use super::client::{ClientTls, Handshake};
use super::keyring::{Cache, Keyring, MissingCertificate};
use super::pem::{self, Authority, Identity};
use super::server::{Configs, Offer};
use super::verify::ClientVerifier;
use crate::sidecar::config::{Pair, ServingFiles, TlsFiles};

pub(crate) struct Store {
    /// How to call the webhook. `None` until the files for that are usable.
    pub client: Arc<ArcSwapOption<ClientTls>>,
    server: ArcSwapOption<(Keyring, Arc<Configs>)>,
    cache: Arc<Cache>,
    files: TlsFiles,
    may_splice: bool,
    /// What the files held when they were last read. The kubelet swaps a symlink, so times and inodes mislead.
    contents: Mutex<Vec<Option<Vec<u8>>>>,
}

impl Store {
    /// Also says why there is no pair, if there is none: some webhooks make their files after they start.
    /// Beside a good pair, a bad file is a mistake.
    pub fn load(files: TlsFiles, may_splice: bool) -> Result<(Self, Option<String>), Vec<String>> {
        let (contents, (client, server)) = (Mutex::new(snapshot(&files)), Default::default());
        let this = Self { client, server, cache: Cache::new(), files, may_splice, contents };
        match (this.rebuild(), this.read_keys()) {
            (Err(errors), Ok(_)) => Err(errors),
            (_, keys) => Ok((this, keys.err())),
        }
    }

    /// `refused` is the certificate that this caller last refused.
    pub fn offer(
        &self,
        name: Option<&ServerName<'_>>,
        webhook: Option<&Handshake>,
        refused: Option<&CertificateDer<'_>>,
    ) -> Result<Offer, MissingCertificate> {
        let server = self.server.load();
        let (keyring, configs) =
            server.as_deref().filter(|_| self.client.load().is_some()).ok_or(MissingCertificate::NoCertificate)?;
        Ok(Offer { identity: keyring.choose(name, webhook, refused)?, configs: configs.clone() })
    }

    pub fn has_only_a_ca(&self) -> bool {
        self.server.load().as_deref().is_some_and(|(keyring, _)| keyring.has_only_a_ca())
    }

    /// `None` if the files have not changed.
    pub fn reload(&self) -> Option<Result<(), Vec<String>>> {
        let (now, mut contents) = (snapshot(&self.files), self.contents.lock());
        (std::mem::replace(&mut *contents, now) != *contents).then(|| self.rebuild())
    }

    /// Replaces each side whose files work, and returns what is wrong with the rest.
    fn rebuild(&self) -> Result<(), Vec<String>> {
        let server = authority("CLIENT_CA", self.files.client_ca.as_deref()).and_then(|clients| {
            let (clients, keyring) = (clients.map(ClientVerifier::new).transpose()?, self.read_keys()?);
            self.cache.keep(&keyring.pairs);
            self.server.store(Some(Arc::new((keyring, Configs::new(clients)))));
            Ok(())
        });
        let client = authority("UPSTREAM_CA", self.files.upstream_ca.as_deref()).and_then(|authority| {
            let identity = self.files.upstream_pair.as_ref().map(|pair| identity("UPSTREAM", pair)).transpose()?;
            self.client.store(Some(ClientTls::new(authority, self.files.upstream_name.clone(), identity)?.into()));
            Ok(())
        });
        let errors: Vec<_> = server.err().into_iter().chain(client.err()).collect();
        if errors.is_empty() { Ok(()) } else { Err(errors) }
    }

    fn read_keys(&self) -> Result<Keyring, String> {
        let [pairs, issuers] = match &self.files.serving {
            ServingFiles::Pair(pair) => [vec![identity("TLS", pair)?], Vec::new()],
            ServingFiles::Folders { leaves, issuers } => {
                let found = [("TLS_DIR", leaves), ("TLS_CA_DIR", issuers)]
                    .map(|(setting, path)| Some(pairs(setting, path.as_ref()?)));
                if found.iter().flatten().all(Result::is_err) {
                    return Err(found.into_iter().flatten().filter_map(Result::err).collect::<Vec<_>>().join("; "));
                }
                found.map(|pairs| pairs.and_then(Result::ok).unwrap_or_default())
            }
        };
        Ok(Keyring {
            is_pinned: matches!(self.files.serving, ServingFiles::Pair(_)),
            may_splice: self.may_splice,
            pairs: pairs.into_iter().map(Arc::new).collect(),
            issuers: issuers.into_iter().map(Arc::new).collect(),
            upstream_name: self.files.sends_upstream_name.then(|| self.files.upstream_name.clone()),
            cache: self.cache.clone(),
        })
    }
}

fn snapshot(files: &TlsFiles) -> Vec<Option<Vec<u8>>> {
    let own = match &files.serving {
        ServingFiles::Pair(Pair { cert, key }) => vec![cert, key],
        ServingFiles::Folders { leaves, issuers } => leaves.iter().chain(issuers).collect(),
    };
    let upstream = files.upstream_pair.iter().flat_map(|pair| [&pair.cert, &pair.key]);
    own.into_iter()
        .chain(upstream)
        .chain(&files.client_ca)
        .chain(&files.upstream_ca)
        .map(|path| read("", path).ok())
        .collect()
}

fn identity(side: &str, pair: &Pair) -> Result<Identity, String> {
    let (cert, key) = (read(&format!("{side}_CERT"), &pair.cert)?, read(&format!("{side}_KEY"), &pair.key)?);
    Identity::from_pem(&cert, &key).map_err(|error| format!("FAILOPEN_{side}_CERT and FAILOPEN_{side}_KEY: {error}"))
}

fn pairs(setting: &str, path: &Path) -> Result<Vec<Identity>, String> {
    let pairs = pem::pairs(&pem::read(path).map_err(|error| problem(setting, path, error))?);
    if pairs.is_empty() { Err(problem(setting, path, "no certificate here has its key beside it")) } else { Ok(pairs) }
}

fn authority(setting: &str, path: Option<&Path>) -> Result<Option<Authority>, String> {
    let parse = |path| Authority::from_pem(&read(setting, path)?).map_err(|error| problem(setting, path, error));
    path.map(parse).transpose()
}

/// A folder reads as its files, one after another.
fn read(setting: &str, path: &Path) -> Result<Vec<u8>, String> {
    let bytes = if path.is_dir() { pem::read(path).map(|files| files.join(&b'\n')) } else { std::fs::read(path) };
    bytes.map_err(|error| problem(setting, path, error))
}

fn problem(setting: &str, path: &Path, error: impl std::fmt::Display) -> String {
    format!("FAILOPEN_{setting}: {}: {error}", path.display())
}
