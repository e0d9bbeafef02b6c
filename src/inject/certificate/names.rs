//! What the name of a file, a flag or a volume suggests.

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
pub(super) fn suggests_ca(words: &str) -> bool {
    words.split(|c: char| !c.is_ascii_alphanumeric()).any(|part| matches!(part, "ca" | "cacerts" | "trust"))
}

pub(super) fn is_for_others(words: &str) -> bool {
    let mut parts = words.split(|c: char| !c.is_ascii_alphanumeric());
    ["metric", "client", "etcd", "trust", "bundle"].iter().any(|word| words.contains(word))
        || parts.any(|part| matches!(part, "ca" | "cacert" | "cafile"))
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
