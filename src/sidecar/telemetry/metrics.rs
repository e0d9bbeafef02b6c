//! Every metric. Their names are a promise: see `docs/metrics.md`.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};
use prometheus_client::encoding::{EncodeLabelSet, prometheus_text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

use super::log::{self, shorten_tokens};
use crate::policy::Action;
use crate::verdict::{Hazard, Reason, Removed, printable};

const MAX_PATHS: usize = 64;
const MAX_FIELDS: usize = 64;
const OTHER: &str = "other";

/// Each fault, with what can come of it.
const FAULTS: [(&[Reason], &[Action]); 6] = {
    use Action::{Abandon, Allow, Error, Forward, Repair};
    use Reason::*;
    [
        (&[PatchUndecodable, PatchApply, PatchDecode, PatchInvalid, ErrorCode], &[Forward, Allow, Error]),
        (&[PatchApply], &[Repair]),
        (&[HttpError, BadEnvelope], &[Forward, Allow]),
        (&[Unreachable, Hangup, Timeout], &[Allow, Error]),
        (&[Timeout], &[Abandon]),
        (&[TooLarge, BufferFull, CheckLimit, Internal], &[Forward]),
    ]
};

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct RequestLabels {
    path: &'static str,
    outcome: &'static str,
    reason: &'static str,
}

type ByOneLabel = Family<[(&'static str, &'static str); 1], Counter>;

/// A path that has a label of its own.
struct Path {
    full: String,
    label: &'static str,
    /// The series that nearly all requests go to. A good answer has only one outcome.
    ok: OnceLock<Counter>,
}

pub(crate) struct Metrics {
    registry: Registry,
    paths: RwLock<Vec<Path>>,
    requests: Family<RequestLabels, Counter>,
    pub webhook_seconds: Histogram,
    pub own_seconds: Histogram,
    in_flight: Gauge,
    connections: Gauge,
    pub(super) spliced: ByOneLabel,
    pub(super) open_splices: Family<[(&'static str, &'static str); 1], Gauge>,
    pub rules_file_unusable: Gauge,
    pub(super) dropped_lines: ByOneLabel,
    pub buffered_bytes: Gauge,
    pub redials: Counter,
    pub certificate_start: Gauge,
    pub certificate_expiry: Gauge,
    pub certificate_refusals: Counter,
    pub reload_failures: Counter,
    pub splicing: Gauge,
    pub handshake_failures: Counter,
    pub schema_fallbacks: Counter,
    pub schema_fetch_failures: Counter,
    pub schemas_loaded: Gauge,
    pub watch_current: Family<[(&'static str, &'static str); 1], Gauge>,
    pub watch_failures: ByOneLabel,
    pub events: ByOneLabel,
    removed: Family<[(&'static str, &'static str); 2], Counter>,
    removed_fields: Mutex<Vec<&'static str>>,
    hazards: Family<[(&'static str, &'static str); 2], Counter>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut all = Registrar(Registry::with_prefix("failopen"));
        let build: Family<[(&str, &str); 1], Gauge> = all.add("build_info", "The running version");
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        let webhook = Histogram::new([0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 1.5, 2.5, 5.0, 10.0, 30.0]);
        let own = Histogram::new([0.00001, 0.000025, 0.00005, 0.0001, 0.00025, 0.001, 0.005, 0.025, 0.1, 1.0]);
        let this = Self {
            paths: RwLock::default(),
            requests: all.add("requests", "Requests, by what we did and why"),
            webhook_seconds: all.keep("upstream_duration_seconds", "Time spent waiting for the webhook", webhook),
            own_seconds: all.keep("overhead_duration_seconds", "Time spent on rules, checks and the reply", own),
            in_flight: all.add("requests_in_flight", "Requests not yet answered"),
            connections: all.add("connections", "Open inbound connections"),
            spliced: all.add("spliced_connections", "Connections passed to the webhook as plain TCP, unjudged"),
            open_splices: all.add("open_splices", "Spliced connections that are open"),
            rules_file_unusable: all.add("rules_file_unusable", "1 while the rules file has a mistake"),
            dropped_lines: all.add("log_lines_dropped", "Log lines that were not written"),
            buffered_bytes: all.add("buffered_bytes", "Body bytes held"),
            redials: all.add("upstream_retries", "Requests moved to a new connection, since theirs had closed"),
            certificate_expiry: all
                .add("certificate_expiry_timestamp_seconds", "When the served certificate expires; 0 if there is none"),
            certificate_start: all
                .add("certificate_start_timestamp_seconds", "When it became valid; 0 if there is none"),
            certificate_refusals: all
                .add("certificate_refusals", "Handshakes in which the caller refused the certificate"),
            reload_failures: all.add("certificate_reload_failures", "Changes to the TLS files that were unusable"),
            splicing: all.add("splicing", "1 while there is no certificate, and connections pass as plain TCP"),
            handshake_failures: all.add("tls_handshake_failures", "Inbound TLS handshakes that did not finish"),
            schema_fallbacks: all.add("schema_fallbacks", "Patches checked without the cluster's schema"),
            schema_fetch_failures: all.add("schema_fetch_failures", "Failed reads of the cluster's schemas"),
            schemas_loaded: all.add("schemas_loaded", "Group versions whose schema we hold"),
            watch_current: all.add("watch_current", "1 while what we hold of a resource is the cluster's"),
            watch_failures: all.add("watch_failures", "Lists and watches that were refused or broke"),
            events: all.add("events", "Writes of Events, and Events that the queue had no room for"),
            removed: all.add("removed_fields", "Good patches that removed a field"),
            removed_fields: Mutex::default(),
            hazards: all.add("hazards", "Patches that the apiserver accepts, and that do harm afterwards"),
            registry: all.0,
        };
        this.export_zeros(OTHER);
        this
    }

    /// A path gets a label of its own only if it `is_hook`, so that a scanner cannot use them up.
    pub fn count(&self, path: &str, is_hook: bool, outcome: &'static str, reason: Reason) {
        let series = |path| self.requests.get_or_create_owned(&RequestLabels { path, outcome, reason: reason.label() });
        let paths = self.paths.read();
        match paths.iter().find(|known| known.full == path) {
            Some(known) if reason == Reason::Ok => known.ok.get_or_init(|| series(known.label)).inc(),
            Some(known) => series(known.label).inc(),
            None => {
                drop(paths);
                series(if is_hook { self.add_path(path) } else { OTHER }).inc()
            }
        };
    }

    pub fn count_removed(&self, path: &str, removed: &[Removed]) {
        let (path, mut known) = (self.add_path(path), self.removed_fields.lock());
        for Removed { field, .. } in removed {
            if !known.contains(&field.as_str()) && known.len() < MAX_FIELDS {
                known.push(field.clone().leak());
            }
            let field = known.iter().find(|known| *known == field).unwrap_or(&OTHER);
            self.removed.get_or_create(&[("path", path), ("field", field)]).inc();
        }
    }

    pub fn count_hazard(&self, path: &str, hazard: &'static str) {
        let path = self.add_path(path);
        self.hazards.get_or_create(&[("path", path), ("hazard", hazard)]).inc();
    }

    /// Returns the path's label.
    fn add_path(&self, path: &str) -> &'static str {
        let mut paths = self.paths.write();
        let find = |paths: &[Path]| paths.iter().find(|known| known.full == path).map(|known| known.label);
        if find(&paths).is_none() && paths.len() < MAX_PATHS && printable(path, 200) == path {
            let label = shorten_tokens(path).into_owned().leak();
            self.export_zeros(label);
            paths.push(Path { full: path.to_owned(), label, ok: OnceLock::new() });
        }
        find(&paths).unwrap_or(OTHER)
    }

    /// A counter that first appears in a burst has no rate.
    fn export_zeros(&self, path: &'static str) {
        for hazard in Hazard::ALL {
            self.hazards.get_or_create_owned(&[("path", path), ("hazard", hazard.label())]);
        }
        for (reasons, actions) in FAULTS {
            for (reason, action) in reasons.iter().flat_map(|reason| actions.iter().map(move |action| (reason, action)))
            {
                self.requests.get_or_create_owned(&RequestLabels {
                    path,
                    outcome: action.outcome(),
                    reason: reason.label(),
                });
            }
        }
    }

    pub fn count_connection(&self) -> Counted<'_> {
        Counted::new(&self.connections)
    }

    pub fn count_request(&self) -> Counted<'_> {
        Counted::new(&self.in_flight)
    }

    pub fn render(&self) -> String {
        let unread = self.dropped_lines.get_or_create_owned(&[("cause", "queue_full")]);
        unread.inner().fetch_max(log::dropped_lines(), Relaxed);
        let mut text = String::new();
        // Writing to a string does not fail.
        let _ = prometheus_text::encode(&mut text, &self.registry);
        text
    }
}

/// Adds one to a gauge for as long as it lives.
pub(crate) struct Counted<'a>(&'a Gauge);

impl<'a> Counted<'a> {
    pub fn new(gauge: &'a Gauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

struct Registrar(Registry);

impl Registrar {
    fn add<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        self.keep(name, help, M::default())
    }

    fn keep<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.0.register(name, help, metric.clone());
        metric
    }
}
