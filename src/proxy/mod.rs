//! The server. [`exchange`] is the path of a request: accept ([`listener`], [`connection`]), [`buffer`], [`call`],
//! judge ([`checks`]), decide, [`reply`], [`record`].

mod body;
mod budget;
mod buffer;
mod call;
mod certificates;
mod checks;
mod connection;
mod dial;
mod exchange;
mod gate;
mod headers;
mod lane;
mod lifecycle;
mod listener;
mod pages;
mod read_ahead;
mod record;
mod reply;
mod socket;
mod splice;
mod upstream;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::cluster::Cluster;
use crate::config::Settings;
use crate::telemetry::admin::{self, Observed, Status};
use crate::telemetry::{Faults, Metrics};
use crate::verdict::types::Table;
use budget::Budget;
use certificates::Certificates;
use lane::Lane;
use lifecycle::Lifecycle;
use upstream::Upstream;

/// How often the TLS files are read, and spare connections and pages are swept.
const TICK: Duration = Duration::from_secs(1);
/// With more requests in flight than this, memory counts for more than speed.
const BUSY: usize = 64;
/// With more connections than this, each is kept small, and their requests are paced.
const THRONG: usize = 512;

/// What all connections share.
struct Proxy {
    settings: Settings,
    metrics: Arc<Metrics>,
    faults: Faults,
    certificates: Certificates,
    lifecycle: Lifecycle,
    budget: Arc<Budget>,
    seats: Arc<Semaphore>,
    upstream: Upstream,
    lane: Lane,
    cluster: Option<Cluster>,
}

impl Proxy {
    fn is_busy(&self) -> bool {
        self.metrics.in_flight.get() as usize > BUSY
    }

    fn is_thronged(&self) -> bool {
        self.metrics.connections.get() as usize > THRONG
    }
}

/// Why the server did not start.
pub(crate) enum StartError {
    /// A file that a setting names is unusable.
    Settings(Vec<String>),
    Listen(String),
}

/// A server whose ports are open.
pub(crate) struct Server {
    proxy: Arc<Proxy>,
    listener: TcpListener,
    admin: TcpListener,
}

impl Server {
    /// Call this inside a runtime.
    pub fn bind(settings: Settings) -> Result<Self, StartError> {
        let metrics = Arc::new(Metrics::new());
        let cluster =
            settings.judging.kubeconfig.clone().map(|source| Cluster::new(source, metrics.clone())).transpose();
        let (certificates, cluster) = match (Certificates::load(&settings, metrics.clone()), cluster) {
            (Ok(certificates), Ok(cluster)) => (certificates, cluster),
            (certificates, cluster) => {
                return Err(StartError::Settings(
                    certificates.err().into_iter().flatten().chain(cluster.err()).collect(),
                ));
            }
        };
        let listen = |name, address| {
            socket::listen(address).map_err(|error| StartError::Listen(format!("{name}: cannot listen: {error}")))
        };
        let listener = listen("FAILOPEN_LISTEN_ADDR", settings.listen)?;
        let admin = listen("FAILOPEN_ADMIN_ADDR", settings.admin)?;
        // Parse the table now, and not under the first patch.
        Table::embedded();

        let proxy = Proxy {
            budget: Arc::new(Budget::new(settings.max_body, settings.max_buffered, metrics.clone())),
            faults: Faults::default(),
            lifecycle: Lifecycle::new(),
            seats: Arc::new(Semaphore::new(gate::SEATS)),
            upstream: Upstream::new(),
            lane: Lane::new(),
            settings,
            metrics,
            certificates,
            cluster,
        };
        Ok(Self { proxy: Arc::new(proxy), listener, admin })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until `stop`, and then drains.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let [listen, admin] =
            [&self.listener, &self.admin].map(|listener| listener.local_addr().ok().map(|address| address.to_string()));
        let Self { proxy, listener, admin: admin_listener } = self;
        let Settings { upstream, shutdown_delay, shutdown_timeout, judging, .. } = &proxy.settings;
        let (version, policy) = (env!("CARGO_PKG_VERSION"), judging.policies.default.name());
        tracing::info!(version, listen, admin, upstream = upstream.authority(), policy, "listening");

        let accepting = tokio::spawn(listener::accept(listener, proxy.clone()));
        let background =
            [tokio::spawn(admin::serve(admin_listener, proxy.clone())), tokio::spawn(keep_house(proxy.clone()))];
        stop.await;

        tracing::info!("draining");
        let drain = async {
            proxy.lifecycle.drain(*shutdown_delay, &proxy.metrics.in_flight).await;
            accepting.abort();
            proxy.lifecycle.close(&proxy.metrics.connections).await;
        };
        match tokio::time::timeout(*shutdown_timeout, drain).await {
            Ok(()) => tracing::info!("drained"),
            Err(_) => {
                tracing::warn!(in_flight = proxy.metrics.in_flight.get(), "stopping at FAILOPEN_SHUTDOWN_TIMEOUT")
            }
        }
        background.iter().chain([&accepting]).for_each(|task| task.abort());
    }
}

async fn keep_house(proxy: Arc<Proxy>) {
    loop {
        tokio::time::sleep(TICK).await;
        proxy.upstream.sweep();
        proxy.budget.spares.clear();
        // A volume can be slow to read, and a key slow to check.
        let proxy = proxy.clone();
        let _ = tokio::task::spawn_blocking(move || proxy.certificates.reload()).await;
    }
}

impl Observed for Proxy {
    /// An unready sidecar takes its whole pod out of every Service, so nothing else has a say.
    fn is_ready(&self) -> bool {
        !self.lifecycle.state().draining
    }

    fn metrics(&self) -> String {
        self.metrics.render()
    }

    fn status(&self) -> Status {
        let state = match self.certificates.current() {
            _ if !self.is_ready() => "draining",
            Some(_) => "serving",
            None if self.certificates.may_splice => "splicing",
            None => "waiting for a certificate",
        };
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            state: state.to_owned(),
            webhook_unreachable: self.lifecycle.state().unreachable,
            settings: self.settings.effective.iter().cloned().collect(),
            faults: self.faults.last(),
        }
    }
}
