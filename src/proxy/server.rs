//! Puts the parts together, keeps them current, and stops them in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::drain::Drain;
use super::limit::Limit;
use super::listener::Listener;
use super::pool::Pool;
use super::upstream::{SHORTAGE_PAUSE, Upstream};
use super::{socket, stack};
use crate::cluster::Cluster;
use crate::config::Settings;
use crate::policy::Judge;
use crate::telemetry::admin::{self, Admin, Condition};
use crate::telemetry::{Cause, Faults, Metrics, Splices};
use crate::tls::Store;
use crate::verdict::types::Table;

/// How often the TLS files are read, the pool is swept, and a webhook that refuses our TLS is asked again.
const TICK: Duration = Duration::from_secs(1);

/// Why the server did not start.
pub(crate) enum StartError {
    /// A file that a setting names is unusable.
    Settings(Vec<String>),
    Listen(String),
}

/// A server whose ports are open.
pub(crate) struct Server {
    settings: Settings,
    judge: Arc<Judge>,
    metrics: Arc<Metrics>,
    certificates: Arc<Store>,
    socket: TcpListener,
    admin: TcpListener,
}

impl Server {
    /// Call this inside a runtime.
    pub fn bind(settings: Settings) -> Result<Self, StartError> {
        let (metrics, source) = (Arc::new(Metrics::new()), settings.judging.kubeconfig.clone());
        let cluster = source.map(|source| Cluster::new(source, metrics.clone())).transpose();
        let ((certificates, missing), cluster) = match (Store::load(settings.tls.clone()), cluster) {
            (Ok(certificates), Ok(cluster)) => (certificates, cluster),
            (certificates, cluster) => {
                return Err(StartError::Settings(
                    certificates.err().into_iter().flatten().chain(cluster.err()).collect(),
                ));
            }
        };
        match missing {
            Some(error) if settings.may_splice() => tracing::warn!(error, "{}", Cause::NoCertificate.advice()),
            Some(error) => tracing::warn!(
                error,
                "no certificate yet: closing connections, since FAILOPEN_CLIENT_CA or plain http rules out a splice"
            ),
            None => {}
        }
        report_certificate(&certificates, settings.may_splice(), &metrics);
        let listen = |name, address| {
            socket::listen(address).map_err(|error| StartError::Listen(format!("{name}: cannot listen: {error}")))
        };
        let socket = listen("FAILOPEN_LISTEN_ADDR", settings.listen)?;
        let admin = listen("FAILOPEN_ADMIN_ADDR", settings.admin)?;
        // Parse the table now, and not under the first patch.
        Table::embedded();
        let judge = Judge { cluster: cluster.map(|cluster| Arc::new(cluster) as _), ..settings.judging.judge.clone() };
        Ok(Self { settings, judge: judge.into(), metrics, certificates: certificates.into(), socket, admin })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Serves until `stop`, and then drains.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        self.announce();
        let Self { settings, judge, metrics, certificates, socket, admin } = self;
        let (may_splice, drain) = (settings.may_splice(), Arc::new(Drain::default()));
        let (faults, splices) = (Arc::new(Faults::new(&metrics)), Arc::new(Splices::new(&metrics)));
        let upstream = Arc::new(Upstream::new(&settings, certificates.clone()));
        let (pool, limit) = (Pool::new(upstream.clone()), Arc::new(Limit::new(settings.max_connections, may_splice)));

        let mut tasks = JoinSet::new();
        let listener = Listener {
            stack: stack::build(&settings, judge, pool.clone(), drain.clone(), metrics.clone(), faults.clone()),
            origin: settings.upstream.clone(),
            may_splice,
            certificates: certificates.clone(),
            upstream: upstream.clone(),
            pool: pool.clone(),
            limit: limit.clone(),
            drain: drain.clone(),
            metrics: metrics.clone(),
            splices: splices.clone(),
        };
        let accepting = tasks.spawn(Arc::new(listener).run(socket));
        tasks.spawn(reload(certificates.clone(), may_splice, metrics.clone()));
        tasks.spawn(keep_current(pool, upstream.clone(), may_splice));
        let draining = drain.clone();
        let condition = Box::new(move || Condition {
            is_draining: draining.has_started(),
            has_certificate: certificates.serving().is_some(),
            may_splice,
            is_unreachable: upstream.health.is_unreachable(),
        });
        let effective = settings.effective.iter().cloned().collect();
        tasks.spawn(admin::serve(admin, Admin { condition, settings: effective, metrics, faults, splices }));

        stop.await;
        tracing::info!("draining");
        let drained = async {
            drain.run(settings.shutdown_delay).await;
            accepting.abort();
            while limit.accepted() > 0 {
                sleep(SHORTAGE_PAUSE).await;
            }
        };
        match timeout(settings.shutdown_timeout, drained).await {
            Ok(()) => tracing::info!("drained"),
            Err(_) => tracing::warn!(in_flight = drain.activity.calls(), "stopping at FAILOPEN_SHUTDOWN_TIMEOUT"),
        }
    }

    fn announce(&self) {
        let [listen, admin] = [&self.socket, &self.admin].map(|socket| Some(socket.local_addr().ok()?.to_string()));
        let (version, policy) = (env!("CARGO_PKG_VERSION"), self.judge.default.name());
        tracing::info!(version, listen, admin, upstream = self.settings.upstream.authority(), policy, "listening");
    }
}

async fn keep_current(pool: Pool, upstream: Arc<Upstream>, may_splice: bool) {
    let sweep = async {
        loop {
            sleep(TICK).await;
            pool.sweep();
        }
    };
    let probe = async {
        loop {
            sleep(2 * TICK).await;
            upstream.review_refusals().await;
        }
    };
    tokio::select! {
        () = sweep => {}
        () = probe, if may_splice => {}
    }
}

async fn reload(certificates: Arc<Store>, may_splice: bool, metrics: Arc<Metrics>) {
    loop {
        sleep(TICK).await;
        // A volume can be slow to read, and a key slow to check.
        let store = certificates.clone();
        let Ok(Some(reloaded)) = tokio::task::spawn_blocking(move || store.reload()).await else { continue };
        let expires = report_certificate(&certificates, may_splice, &metrics);
        if let Err(errors) = reloaded {
            metrics.reload_failures.inc();
            let error = errors.join("; ");
            tracing::warn!(error, "the TLS files changed and are unusable; keeping what was there before");
        } else {
            tracing::info!(expires, "loaded the TLS files");
        }
    }
}

/// Returns when it expires.
fn report_certificate(certificates: &Store, may_splice: bool, metrics: &Metrics) -> i64 {
    let expires = certificates.serving().map(|serving| serving.expires);
    metrics.splicing.set((may_splice && expires.is_none()).into());
    metrics.certificate_expiry.set(expires.unwrap_or(0));
    expires.unwrap_or(0)
}
