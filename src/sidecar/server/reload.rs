//! Keeps the TLS files and the rules file current, and says what became of them.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::policy::{Judge, Rules, yaml};
use crate::sidecar::client::Upstream;
use crate::sidecar::config::{ServingFiles, Settings};
use crate::sidecar::telemetry::{Metrics, Occasional, shorten_tokens};
use crate::sidecar::tls::{self, Handshake, Offer, Store};
use crate::verdict::printable;

/// How often to ask whether the webhook has moved on to the newest pair in the files.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Certificates {
    pub store: Arc<Store>,
    upstream: Arc<Upstream>,
    may_splice: bool,
    metrics: Arc<Metrics>,
    only_a_ca: Occasional,
    expired: Occasional,
}

impl Certificates {
    pub fn new(store: Store, upstream: Arc<Upstream>, may_splice: bool, metrics: Arc<Metrics>) -> Self {
        let this = Self {
            store: store.into(),
            upstream,
            may_splice,
            metrics,
            only_a_ca: Occasional::default(),
            expired: Occasional::default(),
        };
        this.report();
        this
    }

    pub async fn reload(&self) {
        // A volume can be slow to read, and a key slow to check.
        let store = self.store.clone();
        let reloaded = tokio::task::spawn_blocking(move || store.reload()).await;
        let expires = self.report();
        match reloaded {
            Ok(Some(Ok(()))) => tracing::info!(expires, "loaded the TLS files"),
            Ok(Some(Err(errors))) => {
                self.metrics.reload_failures.inc();
                let error = errors.join("; ");
                tracing::warn!(error, "the TLS files changed and are unusable; keeping what was there before");
            }
            _ => {}
        }
    }

    /// What a new caller would be served with, going by the webhook's latest handshake.
    pub fn current(&self) -> Option<Offer> {
        let (name, handshake) = self.upstream.handshakes.latest().unzip();
        self.store.offer(name.as_ref(), handshake.as_ref(), None).ok()
    }

    /// Shakes hands with the webhook in the background, so that the status and the metrics are true while no new caller
    /// comes: that the webhook is up again, and which certificate it presents.
    pub async fn probe_if_unknown(&self, settings: &Settings) {
        let (name, handshake) = self.upstream.handshakes.latest().unzip();
        let is_unknown = if let Some(Handshake::Accepted { .. }) = handshake {
            let [served, newest] = [self.current(), self.store.offer(name.as_ref(), None, None).ok()];
            served.zip(newest).is_some_and(|(served, newest)| served.identity.leaf() != newest.identity.leaf())
                && self.upstream.handshakes.within(name.as_ref(), PROBE_INTERVAL).is_none()
        } else {
            let follows_webhook = settings.upstream.tls && matches!(settings.tls.serving, ServingFiles::Folders { .. });
            follows_webhook && !matches!(handshake, Some(Handshake::Refused))
        };
        if is_unknown || self.upstream.is_unreachable() {
            self.upstream.probe(name.as_ref()).await;
        }
    }

    /// Returns when the certificate that we serve expires, or 0.
    fn report(&self) -> i64 {
        let validity = self.current().map(|offer| offer.identity.validity);
        let expires = validity.map_or(0, |validity| validity.until);
        self.metrics.splicing.set((self.may_splice && validity.is_none()).into());
        self.metrics.certificate_start.set(validity.map_or(0, |validity| validity.from));
        self.metrics.certificate_expiry.set(expires);
        if validity.is_none() && self.store.has_only_a_ca() && self.only_a_ca.is_due() {
            tracing::warn!(
                "FAILOPEN_TLS_DIR holds only a CA, which is served only if the webhook presents it. If the webhook \
                 signs its certificate from that CA, give inject --ca-secret, or set FAILOPEN_TLS_CA_DIR"
            );
        }
        if validity.is_some() && expires < tls::now() && self.expired.is_due() {
            tracing::warn!(
                expires,
                "the certificate has expired: renew it, and see that the hook's caBundle has its CA"
            );
        }
        expires
    }
}

// Keeps the rules of `RULES_FILE` current.

/// A ConfigMap holds no more than this.
const MAX_FILE: u64 = 1 << 20;

pub(super) struct RulesFile {
    path: PathBuf,
    judge: Arc<Judge>,
    metrics: Arc<Metrics>,
    /// What it held when it was last read, and what is wrong with that.
    state: Mutex<(Result<String, String>, Option<String>)>,
}

impl RulesFile {
    pub fn new(path: PathBuf, judge: Arc<Judge>, metrics: Arc<Metrics>) -> Arc<Self> {
        let this = Arc::new(Self { path, judge, metrics, state: Mutex::new((Ok(String::new()), None)) });
        this.reload();
        this
    }

    /// This reads a file, so it is not for the runtime's own threads.
    pub fn reload(&self) {
        let text = read(&self.path);
        let mut state = self.state.lock();
        if state.0 == text {
            return;
        }
        let rules = text.clone().and_then(|text| Rules::parse(&text).map_err(|errors| errors.join("; ")));
        *state = (text, rules.as_ref().err().map(|error| printable(&shorten_tokens(error), 1000)));
        self.metrics.rules_file_unusable.set(rules.is_err().into());
        match rules {
            Ok(rules) => {
                tracing::info!(rules = rules.written.len(), "loaded FAILOPEN_RULES_FILE");
                self.judge.file_rules.store(rules.into());
            }
            Err(_) => tracing::warn!(error = state.1, "FAILOPEN_RULES_FILE is unusable; keeping the last good rules"),
        }
    }

    pub fn error(&self) -> Option<String> {
        self.state.lock().1.clone()
    }
}

/// A missing file has no rules.
pub(crate) fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(error.to_string()),
        Ok(length) if length as u64 > MAX_FILE => Err("this is over 1 MiB".to_owned()),
        Ok(_) => yaml::decode(&bytes).map(|(text, _)| text),
    }
}
