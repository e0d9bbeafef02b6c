//! The TLS files: read at start, polled for changes, and replaced only by a set that works.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::calling::Calling;
use super::folder;
use super::hello::Name;
use super::keyring::{Keyring, Lack, Presented};
use super::pem::{Authority, Identity};
use super::serving::Serving;
use crate::config::{Pair, ServingFiles, TlsFiles};

/// A caller chooses the name, and a Service has four.
const KEPT_NAMES: usize = 16;

pub(crate) struct Store {
    files: TlsFiles,
    /// What the files held when they were last read. The kubelet swaps a symlink, so times and inodes mislead.
    seen: Mutex<Vec<Option<Vec<u8>>>>,
    keys: Mutex<Option<Keys>>,
    calling: Mutex<Option<Arc<Calling>>>,
    /// By the name that was asked for, the latest last.
    presented: Mutex<Vec<(Name, Presented)>>,
}

#[derive(Clone)]
enum Keys {
    Pair(Arc<Serving>),
    Folders(Arc<Keyring>),
}

impl Store {
    /// Also says why there is no pair, if there is none: some webhooks make their files after they start.
    /// Beside a good pair, a bad file is a mistake.
    pub fn load(files: TlsFiles) -> Result<(Self, Option<String>), Vec<String>> {
        let (seen, (keys, calling, presented)) = (Mutex::new(snapshot(&files)), Default::default());
        let this = Self { files, seen, keys, calling, presented };
        match (this.rebuild(), this.read_keys(None)) {
            (Err(errors), Ok(_)) => Err(errors),
            (_, keys) => Ok((this, keys.err())),
        }
    }

    /// The configuration to accept with, once both sides have one.
    pub fn serving(&self, name: &Name) -> Result<Arc<Serving>, Lack> {
        let keys = self.calling().and_then(|_| lock(&self.keys).clone());
        match keys.ok_or(Lack::NoCertificate)? {
            Keys::Pair(serving) => Ok(serving),
            Keys::Folders(keyring) => {
                let all = lock(&self.presented);
                let presented = all.iter().find(|(asked, _)| asked == name).or(all.last()).map(|(_, it)| it.clone());
                drop(all);
                keyring.choose(name, presented.as_ref())
            }
        }
    }

    /// For the name that was last asked for.
    pub fn current(&self) -> Result<Arc<Serving>, Lack> {
        let name = lock(&self.presented).last().and_then(|(name, _)| name.clone());
        self.serving(&name)
    }

    pub fn calling(&self) -> Option<Arc<Calling>> {
        lock(&self.calling).clone()
    }

    /// Whether what we serve depends on what the webhook presents.
    pub fn follows_webhook(&self) -> bool {
        matches!(self.files.serving, ServingFiles::Folders { .. })
    }

    pub fn has_only_a_ca(&self) -> bool {
        matches!(&*lock(&self.keys), Some(Keys::Folders(keyring)) if keyring.has_only_a_ca())
    }

    pub fn note_presented(&self, name: &Name, presented: Presented) {
        let mut all = lock(&self.presented);
        all.retain(|(asked, _)| asked != name);
        if all.len() == KEPT_NAMES {
            all.remove(0);
        }
        all.push((name.clone(), presented));
    }

    /// `None` if the files have not changed.
    pub fn reload(&self) -> Option<Result<(), Vec<String>>> {
        let now = snapshot(&self.files);
        let mut seen = lock(&self.seen);
        (std::mem::replace(&mut *seen, now) != *seen).then(|| self.rebuild())
    }

    /// Replaces each side whose files work, and returns what is wrong with the rest.
    fn rebuild(&self) -> Result<(), Vec<String>> {
        let keys = authority("CLIENT_CA", self.files.client_ca.as_deref()).and_then(|clients| self.read_keys(clients));
        let keys = keys.map(|keys| *lock(&self.keys) = Some(keys));
        let calling = authority("UPSTREAM_CA", self.files.upstream_ca.as_deref()).and_then(|authority| {
            let identity = self.files.upstream_pair.as_ref().map(|pair| identity("UPSTREAM", pair)).transpose()?;
            *lock(&self.calling) = Some(Arc::new(Calling::new(authority, self.files.upstream_name.clone(), identity)?));
            lock(&self.presented).retain(|(_, presented)| !matches!(presented, Presented::Untrusted));
            Ok(())
        });
        let errors: Vec<_> = keys.err().into_iter().chain(calling.err()).collect();
        if errors.is_empty() { Ok(()) } else { Err(errors) }
    }

    fn read_keys(&self, clients: Option<Authority>) -> Result<Keys, String> {
        match &self.files.serving {
            ServingFiles::Pair(pair) => Ok(Keys::Pair(Serving::new(&identity("TLS", pair)?, clients)?.into())),
            ServingFiles::Folders { leaves, issuers } => {
                let found = [("TLS_DIR", leaves), ("TLS_CA_DIR", issuers)]
                    .map(|(setting, path)| Some(pairs(setting, path.as_ref()?)));
                if found.iter().flatten().all(Result::is_err) {
                    return Err(found.into_iter().flatten().filter_map(Result::err).collect::<Vec<_>>().join("; "));
                }
                let [leaves, issuers] = found.map(|pairs| pairs.and_then(Result::ok).unwrap_or_default());
                Ok(Keys::Folders(Keyring::new(leaves, issuers, clients)?.into()))
            }
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
    let pairs = folder::pairs(&folder::read(path).map_err(|error| problem(setting, path, error))?);
    if pairs.is_empty() { Err(problem(setting, path, "no certificate here has its key beside it")) } else { Ok(pairs) }
}

fn authority(setting: &str, path: Option<&Path>) -> Result<Option<Authority>, String> {
    let parse = |path| Authority::from_pem(&read(setting, path)?).map_err(|error| problem(setting, path, error));
    path.map(parse).transpose()
}

/// A folder reads as its files, one after another.
fn read(setting: &str, path: &Path) -> Result<Vec<u8>, String> {
    let bytes = if path.is_dir() { folder::read(path).map(|files| files.join(&b'\n')) } else { std::fs::read(path) };
    bytes.map_err(|error| problem(setting, path, error))
}

fn problem(setting: &str, path: &Path, error: impl std::fmt::Display) -> String {
    format!("FAILOPEN_{setting}: {}: {error}", path.display())
}
