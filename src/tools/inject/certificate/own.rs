//! Mounts the volume that the webhook itself reads its certificate from.

use super::guess::{self, Pair};
use super::mounted::{Mounted, Readers};
use super::names::is_ca;
use super::server::WebhookServer;
use super::source::{Certificate, Unusable};
use crate::tools::inject::options::Options;

pub(super) fn mount(webhook: &WebhookServer<'_>, options: &Options) -> Result<Certificate, Unusable> {
    let (container, pod, mounted) = (webhook.container, webhook.pod(), Mounted::all_of(webhook));
    let given_folder = ["TLS_DIR", "TLS_CA_DIR"].into_iter().find_map(|name| Some((name, options.setting(name)?)));
    let Pair { cert, key, is_stated } = match (given_folder, options.setting("TLS_CERT"), options.setting("TLS_KEY")) {
        (Some((_, folder)), ..) => Pair::stated(format!("{folder}/tls.crt"), format!("{folder}/tls.key")),
        (_, Some(cert), Some(key)) => Pair::stated(cert.to_owned(), key.to_owned()),
        _ => guess::pair(container, &mounted)?,
    };

    let holder =
        |file: &str| mounted.iter().filter(|mounted| mounted.holds(file)).max_by_key(|mounted| mounted.path.len());
    let (Some(cert_holder), Some(key_holder)) = (holder(&cert), holder(&key)) else {
        return Err(Unusable::new("its certificate is in no volume", None));
    };
    let readers = [cert_holder.readers(&cert, container, pod), key_holder.readers(&key, container, pod)];
    let is_written_at_run_time = key_holder.volume.default_mode().is_none();
    if readers.contains(&Readers::Root) {
        let problem = if is_written_at_run_time {
            "its key is in a file that probably only root can read"
        } else {
            "only root can read its key, unless the pod has an fsGroup"
        };
        return Err(Unusable::new(problem, key_holder.secret()));
    }
    let mut holders = vec![cert_holder, key_holder];
    holders.dedup_by_key(|holder| holder.path);
    if holders.iter().any(|holder| holder.mount.has_sub_path_expression()) {
        return Err(Unusable::new("its certificate is mounted with subPathExpr", key_holder.secret()));
    }
    let doubt = match key_holder.absent_secret {
        _ if is_written_at_run_time => {
            Some(format!("the webhook keeps its key in {}, in a file that failopen can read", key_holder.path))
        }
        Some(secret) if !is_stated => {
            Some(format!("the optional Secret {secret} comes to hold the webhook's certificate"))
        }
        _ => None,
    };
    let mut certificate = Certificate {
        mounts: holders.iter().map(|holder| holder.read_only()).collect(),
        volumes: holders.iter().map(|holder| holder.volume.0.clone()).collect(),
        needs_root_group: readers.contains(&Readers::RootGroup),
        is_stated,
        doubt,
        ..Certificate::default()
    };
    // The names are a guess at best, so the server is left to find the pair, unless its files are in two places.
    let [cert_folder, key_folder] = [&cert, &key].map(|file| file.rsplit_once('/').map(|(folder, _)| folder));
    let names_files = options.setting("TLS_CERT").or(options.setting("TLS_KEY")).is_some();
    match cert_folder.filter(|folder| cert_folder == key_folder && cert_holder.holds(folder) && !names_files) {
        Some(folder) => certificate.use_folder(given_folder.map_or("TLS_DIR", |(name, _)| name), folder),
        None => certificate.use_pair(cert, key, cert_holder.files.iter().find(|file| is_ca(file)).cloned()),
    }
    Ok(certificate)
}
