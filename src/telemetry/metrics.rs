//! Every metric. Their names are a promise: see `docs/metrics.md`.

use std::sync::{PoisonError, RwLock};

use prometheus_client::encoding::{EncodeLabelSet, prometheus_text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

use crate::verdict::{Reason, printable};

const MAX_PATHS: usize = 64;
const OTHER_PATH: &str = "other";

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct RequestLabels {
    path: &'static str,
    outcome: &'static str,
    reason: &'static str,
}

pub(crate) struct Metrics {
    registry: Registry,
    paths: RwLock<Vec<&'static str>>,
    requests: Family<RequestLabels, Counter>,
    pub webhook_seconds: Histogram,
    pub own_seconds: Histogram,
    pub in_flight: Gauge,
    pub connections: Gauge,
    pub buffered_bytes: Gauge,
    pub stale_retries: Counter,
    pub certificate_expiry: Gauge,
    pub reload_failures: Counter,
    pub splicing: Gauge,
    pub handshake_failures: Counter,
    pub schema_fallbacks: Counter,
    pub schema_fetch_failures: Counter,
    pub schemas_loaded: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("failopen");
        let r = &mut registry;
        let build: Family<[(&str, &str); 1], Gauge> = add(r, "build_info", "The running version", Family::default());
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        let webhook = Histogram::new([0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 1.5, 2.5, 5.0, 10.0, 30.0]);
        let own = Histogram::new([0.00001, 0.000025, 0.00005, 0.0001, 0.00025, 0.001, 0.005, 0.025, 0.1, 1.0]);
        Self {
            paths: RwLock::default(),
            requests: add(r, "requests", "Requests, by what we did and why", Family::default()),
            webhook_seconds: add(r, "upstream_duration_seconds", "Time spent waiting for the webhook", webhook),
            own_seconds: add(r, "overhead_duration_seconds", "Time spent on rules, checks and the reply", own),
            in_flight: add(r, "requests_in_flight", "Requests not yet answered", Gauge::default()),
            connections: add(r, "connections", "Open inbound connections", Gauge::default()),
            buffered_bytes: add(r, "buffered_bytes", "Body bytes held", Gauge::default()),
            stale_retries: add(
                r,
                "upstream_retries",
                "Requests sent again after a pooled connection closed",
                Counter::default(),
            ),
            certificate_expiry: add(
                r,
                "certificate_expiry_timestamp_seconds",
                "When the served certificate expires; 0 if there is none",
                Gauge::default(),
            ),
            reload_failures: add(
                r,
                "certificate_reload_failures",
                "Changes to the TLS files that were unusable",
                Counter::default(),
            ),
            splicing: add(
                r,
                "splicing",
                "1 while there is no certificate, and connections pass as plain TCP",
                Gauge::default(),
            ),
            handshake_failures: add(
                r,
                "tls_handshake_failures",
                "Inbound TLS handshakes that did not finish",
                Counter::default(),
            ),
            schema_fallbacks: add(
                r,
                "schema_fallbacks",
                "Patches checked without the cluster's schema",
                Counter::default(),
            ),
            schema_fetch_failures: add(
                r,
                "schema_fetch_failures",
                "Failed reads of the cluster's schemas",
                Counter::default(),
            ),
            schemas_loaded: add(r, "schemas_loaded", "Group versions whose schema we hold", Gauge::default()),
            registry,
        }
    }

    /// A path gets a label of its own only if it `is_hook`, so that a scanner cannot use them up.
    pub fn count(&self, path: &str, is_hook: bool, outcome: &'static str, reason: Reason) {
        let labels = RequestLabels { path: self.path_label(path, is_hook), outcome, reason: reason.label() };
        self.requests.get_or_create(&labels).inc();
    }

    fn path_label(&self, path: &str, is_hook: bool) -> &'static str {
        let find = |paths: &[&'static str]| paths.iter().copied().find(|known| *known == path);
        let known = find(&self.paths.read().unwrap_or_else(PoisonError::into_inner));
        if known.is_some() || !is_hook || printable(path, 200) != path {
            return known.unwrap_or(OTHER_PATH);
        }
        let mut paths = self.paths.write().unwrap_or_else(PoisonError::into_inner);
        if find(&paths).is_none() && paths.len() < MAX_PATHS {
            paths.push(path.to_owned().leak());
        }
        find(&paths).unwrap_or(OTHER_PATH)
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string does not fail.
        let _ = prometheus_text::encode(&mut text, &self.registry);
        text
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}
