//! Finds the certificate and key that a webhook serves with, and a user that can read them.

mod advice;
mod guess;
mod mounted;
mod names;
mod secret;
mod source;

use super::options::{Options, Result};
use super::plan::Plan;
use crate::manifest::{Container, Id};
use mounted::{Mounted, Readers};
use names::is_ca;
pub(super) use source::Certificate;

pub(super) fn find(plan: &Plan<'_>, workload: Id, webhook: Container<'_>, options: &Options) -> Result<Certificate> {
    if options.has_secret() {
        return secret::mount(plan, workload, webhook, options);
    }
    reuse(plan, workload, webhook, options).map_err(|problem| format!("container {}: {problem}", webhook.name()))
}

/// The options for one webhook, over its `earlier` ones. Among several, a Secret is for those that mount none.
pub(super) fn options_for(
    plan: &mut Plan<'_>,
    earlier: Option<Options>,
    workload: Id,
    webhook: Container<'_>,
    who: &str,
) -> Options {
    let mut asked = plan.request.options.clone();
    if plan.has_several && reuse(plan, workload, webhook, &Options::default()).is_ok() {
        (asked.tls_secret, asked.ca_secret) = (None, None);
    }
    let options = asked.over(earlier.as_ref());
    let kept: Vec<_> = options.flags().into_iter().filter(|flag| !asked.flags().contains(flag)).collect();
    if !kept.is_empty() {
        plan.note(format!(
            "{who}: kept from the earlier run: {}. Give a flag again to change it, as in --policy Inherit; \
             --set NAME= takes a setting back",
            kept.join(", ")
        ));
    }
    options
}

/// Mounts the webhook's own volume.
fn reuse(plan: &Plan<'_>, workload: Id, webhook: Container<'_>, options: &Options) -> Result<Certificate> {
    let (all, pod) = (&plan.manifests, plan.manifests.workload(workload).pod());
    let advise = |problem: &str| format!("{problem}; {}", advice::advice(all, workload, webhook));
    let mounted: Vec<_> = webhook.mounts().filter_map(|mount| Mounted::new(all, workload, mount)).collect();
    let given_folder = ["TLS_DIR", "TLS_CA_DIR"].into_iter().find_map(|name| Some((name, options.setting(name)?)));
    let (cert, key) = match (given_folder, options.setting("TLS_CERT"), options.setting("TLS_KEY")) {
        (Some((_, folder)), ..) => (format!("{folder}/tls.crt"), format!("{folder}/tls.key")),
        (_, Some(cert), Some(key)) => (cert.to_owned(), key.to_owned()),
        _ => guess::pair(webhook, &mounted).map_err(|problem| advise(&problem))?,
    };

    let holder =
        |file: &str| mounted.iter().filter(|mounted| mounted.holds(file)).max_by_key(|mounted| mounted.path.len());
    let (Some(cert_holder), Some(key_holder)) = (holder(&cert), holder(&key)) else {
        return Err(advise("its certificate is in no volume"));
    };
    let readers = [cert_holder.readers(&cert, webhook, pod), key_holder.readers(&key, webhook, pod)];
    if readers.contains(&Readers::Root) {
        return Err("only root can read its key; set an fsGroup, or give --tls-secret NAME".to_owned());
    }
    let mut holders = vec![cert_holder, key_holder];
    holders.dedup_by_key(|holder| holder.path);
    if holders.iter().any(|holder| holder.mount.has_sub_path_expression()) {
        return Err("its certificate is mounted with subPathExpr; give --tls-secret NAME".to_owned());
    }
    let unsure = "failopen may be unable to read a key written at run time: set runAsUser on the webhook";
    let mut certificate = Certificate {
        mounts: holders.iter().map(|holder| holder.read_only()).collect(),
        volumes: holders.iter().map(|holder| holder.volume.0.clone()).collect(),
        needs_root_group: readers.contains(&Readers::RootGroup),
        caveats: readers.contains(&Readers::Unknown).then(|| unsure.to_owned()).into_iter().collect(),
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
