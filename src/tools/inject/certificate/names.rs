//! What the name of a file, a flag or a volume suggests.

use crate::tools::manifest::words;

pub(super) fn pair_among(files: &[String]) -> Option<(String, String)> {
    let find = |usual: &str, is_it: fn(&str) -> bool| {
        let leaves = files.iter().filter(|file| !is_for_others(&file_name(file).to_lowercase()) && !is_of_ca(file));
        leaves
            .filter(|file| is_it(&file_name(file).to_lowercase()))
            .min_by_key(|file| file_name(file) != usual)
            .cloned()
    };
    find("tls.crt", |name| is_cert(name) || (name.ends_with(".pem") && !is_key(name))).zip(find("tls.key", is_key))
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether a Secret's name, or the flag that gives it, speaks of a CA.
pub(super) fn suggests_ca(name: &str) -> bool {
    words(name).iter().any(|word| matches!(&**word, "ca" | "cacerts" | "trust"))
}

/// The same for a Secret of this workload's, whose own name may have such a word in it.
pub(super) fn is_named_as_ca(secret: &str, workload: &str) -> bool {
    suggests_ca(secret.strip_prefix(workload).unwrap_or(secret))
}

/// Whether a name speaks of a certificate that is not the webhook's own: a CA's, or that of another connection.
pub(super) fn is_for_others(name: &str) -> bool {
    is_for_other_servers(name)
        || ["trust", "bundle"].iter().any(|word| name.contains(word))
        || words(name).iter().any(|word| matches!(&**word, "ca" | "cacert" | "cacerts" | "cafile"))
}

/// The apiserver calls a webhook over HTTP, and never over gRPC.
pub(super) fn is_for_other_servers(name: &str) -> bool {
    ["metric", "client", "etcd", "grpc"].iter().any(|word| name.contains(word))
}

/// Whether the name of a Secret, or of one of its keys, speaks of a password, a token or an API key.
pub(super) fn is_credential(name: &str) -> bool {
    #[rustfmt::skip]
    const SIGNS: [&str; 15] = [
        "apikey", "appkey", "accesskey", "secretkey", "clientsecret", "token", "password", "passwd", "license",
        "licence", "credential", "creds", "login", "dockerconfig", "kubeconfig",
    ];
    let letters = words(name).concat();
    ![".pem", ".crt", ".key"].iter().any(|end| name.ends_with(end)) && SIGNS.iter().any(|sign| letters.contains(sign))
}

pub(super) fn is_key(words: &str) -> bool {
    words.contains("key")
}

pub(super) fn is_cert(words: &str) -> bool {
    (words.contains("cert") || words.contains("crt")) && !is_key(words)
}

fn is_of_ca(path: &str) -> bool {
    let name = file_name(path).to_lowercase();
    name.starts_with("ca") || name.starts_with("root")
}

pub(super) fn is_ca(path: &str) -> bool {
    is_of_ca(path) && !is_key(&file_name(path).to_lowercase())
}
