//! Keeps the rules of `RULES_FILE` current.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::policy::yaml;
use crate::policy::{Judge, Rules};
use crate::sidecar::telemetry::{Metrics, shorten_tokens};
use crate::verdict::printable;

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
