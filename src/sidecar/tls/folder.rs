//! A folder of PEM files under any names, whose certificates are paired with keys by their public key.

use std::path::Path;

use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::pem::{Identity, without_bom};

/// A Secret holds no more than this.
const MAX_FILE: u64 = 1 << 20;

/// The contents of the folder's files, in the order of their names. The kubelet's own entries are folders.
pub(super) fn read(folder: &Path) -> std::io::Result<Vec<Vec<u8>>> {
    let mut paths: Vec<_> = std::fs::read_dir(folder)?.filter_map(|entry| Some(entry.ok()?.path())).collect();
    paths.retain(|path| path.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_FILE));
    paths.sort();
    let (files, errors): (Vec<_>, Vec<_>) = paths.iter().map(std::fs::read).partition(Result::is_ok);
    // A file that is not ours to read matters only if it is the one that we need.
    let files: Vec<_> = files.into_iter().flatten().collect();
    errors.into_iter().find_map(Result::err).filter(|_| keys(&files).is_empty()).map_or(Ok(files), Err)
}

/// Each certificate that has its key here, with those that follow it in its file as its chain.
pub(super) fn pairs(files: &[Vec<u8>]) -> Vec<Identity> {
    let (keys, mut pairs) = (keys(files), Vec::new());
    for file in files {
        let certificates: Vec<_> = CertificateDer::pem_slice_iter(without_bom(file)).flatten().collect();
        for chain in (0..certificates.len()).filter_map(|start| certificates.get(start..)) {
            pairs.extend(keys.iter().find_map(|key| Identity::new(chain.to_vec(), key.clone_key()).ok()));
        }
    }
    pairs
}

fn keys(files: &[Vec<u8>]) -> Vec<PrivateKeyDer<'static>> {
    files.iter().flat_map(|file| PrivateKeyDer::pem_slice_iter(without_bom(file)).flatten()).collect()
}
