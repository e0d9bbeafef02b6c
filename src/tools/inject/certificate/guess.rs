//! Which of a container's files are its certificate and key, going by its arguments and its mounts.

use super::mounted::Mounted;
use super::names::{file_name, is_ca, is_cert, is_credential, is_for_others, is_key, pair_among};
use super::source::Unusable;
use crate::tools::manifest::{Container, suggests_tls, suggests_webhook};

/// Where controller-runtime looks unless it is told otherwise.
const USUAL_DIRECTORY: &str = "/tmp/k8s-webhook-server/serving-certs";

/// The least score of a mount that is taken for the certificate's.
const LIKELY: i32 = 2;

/// A flag or a variable in lower case, and its value.
type Setting<'v> = (String, &'v str);

/// The paths of a certificate and its key.
pub(super) struct Pair {
    pub cert: String,
    pub key: String,
    /// The webhook is told to read them there, or does so by default.
    pub is_stated: bool,
}

impl Pair {
    pub fn stated(cert: String, key: String) -> Self {
        Self { cert, key, is_stated: true }
    }
}

pub(super) fn pair(container: Container<'_>, mounted: &[Mounted<'_>]) -> Result<Pair, Unusable> {
    let settings = settings(container);
    if let Some((cert, key)) = named_in_full(&settings, mounted).or_else(|| mounted_one_by_one(mounted)) {
        return Ok(Pair::stated(cert, key));
    }
    let best = likeliest(&settings, mounted)?;
    let directory = named_directory(&settings, best).unwrap_or(best.path);
    let named = |is_it: fn(&str) -> bool| {
        let (_, file) = settings.iter().find(|setting| is_it(&setting.0) && is_bare_file_name(setting))?;
        Some(format!("{directory}/{file}"))
    };
    let (cert, key) =
        pair_among(&best.files).unwrap_or_else(|| (format!("{directory}/tls.crt"), format!("{directory}/tls.key")));
    let is_stated = is_stated(&settings, best);
    Ok(Pair { cert: named(is_cert).unwrap_or(cert), key: named(is_key).unwrap_or(key), is_stated })
}

/// How many mounts look as if they held a serving certificate.
pub(super) fn count_likely(container: Container<'_>, mounted: &[Mounted<'_>]) -> usize {
    let settings = settings(container);
    mounted.iter().filter(|mounted| score(&settings, mounted) >= LIKELY).count()
}

fn settings(container: Container<'_>) -> Vec<Setting<'_>> {
    let settings =
        container.settings().into_iter().filter(|it| !is_for_others(it.spelling) && !is_for_others(&it.name));
    settings.map(|it| (it.name, it.value)).collect()
}

fn named_in_full(settings: &[Setting<'_>], mounted: &[Mounted<'_>]) -> Option<(String, String)> {
    let is_file = |(name, path): &&Setting<'_>| {
        path.starts_with('/') && !name.contains("dir") && !mounted.iter().any(|mounted| mounted.is_directory(path))
    };
    let mut files: Vec<_> = settings.iter().filter(is_file).filter(|(_, path)| !is_ca(path)).collect();
    files.sort_by_key(|(name, path)| {
        (!mounted.iter().any(|mounted| mounted.holds(path)), !name.contains("webhook"), !name.contains("tls"))
    });
    let those = |is_it: fn(&str) -> bool| {
        let files =
            files.iter().filter(move |(name, path)| is_it(&format!("{name} {}", file_name(path).to_lowercase())));
        files.map(|(_, path)| *path)
    };
    let cert = those(is_cert).next()?;
    let is_beside_cert = |key: &&str| key.strip_suffix(file_name(key)) == cert.strip_suffix(file_name(cert));
    let key = those(is_key).find(is_beside_cert).or(those(is_key).next())?;
    Some((cert.to_owned(), key.to_owned()))
}

/// The certificate and the key, if each is mounted as a single file with a `subPath`.
fn mounted_one_by_one(mounted: &[Mounted<'_>]) -> Option<(String, String)> {
    let files = mounted.iter().filter(|mounted| !mounted.is_directory(mounted.path));
    pair_among(&files.map(|mounted| mounted.path.to_owned()).collect::<Vec<_>>())
}

fn likeliest<'m, 'v>(settings: &[Setting<'_>], mounted: &'m [Mounted<'v>]) -> Result<&'m Mounted<'v>, Unusable> {
    let mut secrets = mounted.iter().filter(|mounted| mounted.volume.secrets().next().is_some());
    let only_secret = secrets.next().filter(|_| secrets.next().is_none());
    let top = mounted.iter().map(|mounted| score(settings, mounted)).max().filter(|&top| top >= LIKELY);
    match mounted.iter().filter(|mounted| Some(score(settings, mounted)) == top).collect::<Vec<_>>()[..] {
        [best] => match best.absent_secret {
            // A chart has such volumes for those who bring a certificate of their own.
            Some(secret) if !is_stated(settings, best) && only_secret.is_none() => {
                let problem =
                    "its likeliest volume is an optional Secret, which is not in the input and may never exist";
                Err(Unusable::new(problem, Some(secret)))
            }
            _ => Ok(best),
        },
        [] => match only_secret.map(|only| (only, score(settings, only))) {
            Some((only, 0..)) if only.absent_secret.is_some() => Ok(only),
            Some((only, 1..)) => Err(Unusable::new("no certificate volume found", only.secret())),
            _ => Err(Unusable::new("no certificate volume found", None)),
        },
        _ => only_secret
            .filter(|only| Some(score(settings, only)) == top)
            .ok_or_else(|| Unusable::new("several volumes could hold its certificate", None)),
    }
}

/// How much a mount looks like the one with the serving certificate.
fn score(settings: &[Setting<'_>], mounted: &Mounted<'_>) -> i32 {
    let names = [mounted.mount.name(), mounted.path, mounted.volume.secrets().next().map_or("", |it| it.name())];
    let words = names.join(" ").to_lowercase();
    let has_pair = pair_among(&mounted.files).is_some();
    // A folder of the node's, such as /etc/ssl/certs, holds CAs to trust unless the webhook is told otherwise.
    let is_wrong = mounted.volume.is("configMap")
        || (mounted.volume.is("hostPath") && !is_stated(settings, mounted))
        || (!has_pair && !mounted.files.is_empty())
        || mounted.lacks_certificate;
    let signs = [
        (named_directory(settings, mounted).is_some(), 8),
        (mounted.path == USUAL_DIRECTORY, 6),
        (has_pair, 2),
        (suggests_tls(&words), 2),
        (suggests_webhook(&words) || words.contains("serv"), 1),
        (is_for_others(&words) || names.into_iter().any(is_credential), -4),
        (is_wrong, -20),
    ];
    signs.into_iter().filter(|(seen, _)| *seen).map(|(_, weight)| weight).sum()
}

fn is_stated(settings: &[Setting<'_>], mounted: &Mounted<'_>) -> bool {
    named_directory(settings, mounted).is_some() || mounted.path == USUAL_DIRECTORY
}

/// A directory in this mount that a setting such as `--cert-dir` names.
fn named_directory<'v>(settings: &[Setting<'v>], mounted: &Mounted<'_>) -> Option<&'v str> {
    let mut paths = settings.iter().filter(|(name, _)| suggests_tls(name)).map(|(_, path)| path.trim_end_matches('/'));
    paths.find(|path| mounted.holds(path) && !file_name(path).contains('.'))
}

/// Whether a setting names a file with no folder, as `--cert-name=server.crt` does.
fn is_bare_file_name((name, value): &Setting<'_>) -> bool {
    let has_suffix = [".crt", ".key", ".pem"].iter().any(|end| value.ends_with(end));
    let is_bare = !value.is_empty() && !value.contains('/') && !value.starts_with('-');
    is_bare && (has_suffix || name.contains("name") || name.contains("file")) && !name.contains("secret")
}
