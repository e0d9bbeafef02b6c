//! The TLS files: read at start, polled for changes, and replaced only by a set that works.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use super::calling::Calling;
use super::pem::{Authority, Identity};
use super::serving::Serving;
use crate::config::{Pair, TlsFiles};

pub(crate) struct Store {
    files: TlsFiles,
    /// What the files held when they were last read. The kubelet swaps a symlink, so times and inodes mislead.
    seen: Mutex<Vec<Option<Vec<u8>>>>,
    serving: RwLock<Option<Arc<Serving>>>,
    calling: RwLock<Option<Arc<Calling>>>,
}

impl Store {
    /// Also says why there is no pair to serve, if there is none: some webhooks make their files after they start.
    /// Beside a good pair, a bad file is a mistake.
    pub fn load(files: TlsFiles) -> Result<(Self, Option<String>), Vec<String>> {
        let seen = Mutex::new(snapshot(&files));
        let this = Self { files, seen, serving: RwLock::default(), calling: RwLock::default() };
        match (this.rebuild(), this.serving_pair()) {
            (Err(errors), Ok(_)) => Err(errors),
            (_, pair) => Ok((this, pair.err())),
        }
    }

    /// The configuration to accept with, once both sides have one.
    pub fn serving(&self) -> Option<Arc<Serving>> {
        self.calling().and(self.serving.read().unwrap_or_else(PoisonError::into_inner).clone())
    }

    pub fn calling(&self) -> Option<Arc<Calling>> {
        self.calling.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// `None` if the files have not changed.
    pub fn reload(&self) -> Option<Result<(), Vec<String>>> {
        let now = snapshot(&self.files);
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        (std::mem::replace(&mut *seen, now) != *seen).then(|| self.rebuild())
    }

    /// Replaces each side whose files work, and returns what is wrong with the rest.
    fn rebuild(&self) -> Result<(), Vec<String>> {
        let serving = self.serving_pair().and_then(|identity| {
            let serving = Serving::new(identity, authority("CLIENT_CA", self.files.client_ca.as_deref())?)?;
            *self.serving.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(serving));
            Ok(())
        });
        let calling = authority("UPSTREAM_CA", self.files.upstream_ca.as_deref()).and_then(|authority| {
            let identity = self.files.upstream_pair.as_ref().map(|pair| identity("UPSTREAM", pair)).transpose()?;
            let calling = Calling::new(authority, self.files.upstream_name.clone(), identity)?;
            *self.calling.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(calling));
            Ok(())
        });
        let errors: Vec<_> = serving.err().into_iter().chain(calling.err()).collect();
        if errors.is_empty() { Ok(()) } else { Err(errors) }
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
