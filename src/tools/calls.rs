//! What one apiserver has counted of its calls to each hook, since it started.

use std::collections::HashMap;

use serde::Serialize;

use super::manifest::Hook;

const PREFIX: &str = "apiserver_admission_webhook_";

#[derive(Default)]
pub(crate) struct CallCounts {
    /// When the process started, which tells one apiserver of a cluster from another.
    started: Option<String>,
    /// By the hook's name, and whether it is mutating. Hooks that share both are counted together.
    hooks: HashMap<(String, bool), Calls>,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Calls {
    pub total: u64,
    /// Those that got no usable answer, whether the request then went on or was refused.
    pub failed: u64,
    /// Those whose patch could not be applied, which refuses the request under either `failurePolicy`.
    pub blocked: u64,
    pub mean_seconds: f64,
}

impl CallCounts {
    /// From the text of `/metrics`.
    pub fn read(metrics: &str) -> Self {
        let (mut hooks, mut seconds) = (HashMap::<_, Calls>::new(), HashMap::<_, f64>::new());
        for (metric, labels, value) in metrics.lines().filter_map(sample) {
            // No value of these labels can have a comma or a quote.
            let label = |key: &str| labels.split(',').find_map(|it| it.strip_prefix(key)?.strip_prefix('='));
            let label = |key: &str| label(key).unwrap_or_default().trim_matches('"');
            let key = (label("name").to_owned(), label("type") == "admit");
            let calls = hooks.entry(key.clone()).or_default();
            match (metric, label("error_type")) {
                ("request_total", _) => calls.total += value as u64,
                ("fail_open_count", _) | ("rejection_count", "calling_webhook_error") => calls.failed += value as u64,
                ("rejection_count", "apiserver_internal_error") if key.1 => calls.blocked += value as u64,
                ("admission_duration_seconds_sum", _) => *seconds.entry(key).or_default() += value,
                _ => {}
            }
        }
        for (key, calls) in &mut hooks {
            calls.mean_seconds = seconds.get(key).unwrap_or(&0.0) / calls.total.max(1) as f64;
        }
        let started = metrics.lines().find_map(|line| line.strip_prefix("process_start_time_seconds "));
        Self { started: started.map(Into::into), hooks }
    }

    pub fn of(&self, hook: Hook<'_>) -> Calls {
        self.hooks.get(&(hook.name().to_owned(), hook.is_mutating())).copied().unwrap_or_default()
    }

    /// How many of a hook's calls have failed since `earlier`. Two apiservers cannot be compared.
    pub fn failed_since(&self, earlier: &Self, hook: Hook<'_>) -> u64 {
        if self.started == earlier.started { self.of(hook).failed.saturating_sub(earlier.of(hook).failed) } else { 0 }
    }
}

/// A line's metric less the prefix, its labels and its value. Past a million, a count has an exponent.
fn sample(line: &str) -> Option<(&str, &str, f64)> {
    let (metric, rest) = line.strip_prefix(PREFIX)?.split_once('{')?;
    let (labels, value) = rest.rsplit_once("} ")?;
    Some((metric, labels, value.parse().ok()?))
}
