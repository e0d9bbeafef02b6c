//! Keeps the TLS files current, and says what became of them.

use std::sync::Arc;

use crate::telemetry::Metrics;
use crate::tls::Store;

pub(super) async fn reload(certificates: &Arc<Store>, may_splice: bool, metrics: &Metrics) {
    // A volume can be slow to read, and a key slow to check.
    let store = certificates.clone();
    let Ok(Some(reloaded)) = tokio::task::spawn_blocking(move || store.reload()).await else { return };
    let expires = report(certificates, may_splice, metrics);
    if let Err(errors) = reloaded {
        metrics.reload_failures.inc();
        let error = errors.join("; ");
        tracing::warn!(error, "the TLS files changed and are unusable; keeping what was there before");
    } else {
        tracing::info!(expires, "loaded the TLS files");
    }
}

/// Returns when it expires.
pub(super) fn report(certificates: &Store, may_splice: bool, metrics: &Metrics) -> i64 {
    let expires = certificates.serving().map(|serving| serving.expires);
    metrics.splicing.set((may_splice && expires.is_none()).into());
    metrics.certificate_expiry.set(expires.unwrap_or(0));
    expires.unwrap_or(0)
}
