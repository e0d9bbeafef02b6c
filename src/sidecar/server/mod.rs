//! Puts the parts together, keeps them current, and stops them in order.

pub(crate) mod reload;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use reload::{Certificates, RulesFile};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::policy::Judge;
use crate::sidecar::client::{self, Upstream};
use crate::sidecar::cluster::Cluster;
use crate::sidecar::config::Settings;
use crate::sidecar::config::values::Listen;
use crate::sidecar::proxy::{self, Drain};
use crate::sidecar::telemetry::admin::{self, Admin, Health, Phase};
use crate::sidecar::telemetry::{Cause, Telemetry, shorten_tokens};
use crate::sidecar::tls::Store;
use crate::verdict::types::Table;

/// How often files are read again, and the webhook's name is looked up again.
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
    telemetry: Telemetry,
    certificates: Arc<Certificates>,
    upstream: Arc<Upstream>,
    rules_file: Option<Arc<RulesFile>>,
    socket: TcpListener,
    admin: TcpListener,
}

impl Server {
    /// Call this inside a runtime.
    pub fn bind(settings: Settings) -> Result<Self, StartError> {
        let telemetry = Telemetry::new(settings.has_events);
        let cluster = Cluster::new(&settings.judging, &telemetry.metrics);
        let ((certificates, missing), cluster) =
            match (Store::load(settings.tls.clone(), settings.may_splice()), cluster) {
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
        let (name, sends_callers_name) = (settings.tls.upstream_name.clone(), !settings.tls.sends_upstream_name);
        let upstream =
            Arc::new(Upstream::new(settings.upstream.clone(), name, sends_callers_name, certificates.client.clone()));
        let certificates =
            Certificates::new(certificates, upstream.clone(), settings.may_splice(), telemetry.metrics.clone()).into();
        let listen = |name, address| {
            listen(address).map_err(|error| StartError::Listen(format!("{name}: cannot listen: {error}")))
        };
        let socket = listen("FAILOPEN_LISTEN_ADDR", settings.listen)?;
        let admin = listen("FAILOPEN_ADMIN_ADDR", settings.admin)?;
        // Parse the table now, and not under the first patch.
        Table::embedded();
        if let Some((cluster, events)) = cluster.as_ref().zip(telemetry.events.clone()) {
            cluster.start_sending(events);
        }
        let judge = Judge { cluster: cluster.map(|cluster| Arc::new(cluster) as _), ..settings.judging.judge.clone() };
        let judge = Arc::new(judge);
        let rules_file = settings
            .judging
            .rules_file
            .clone()
            .map(|path| RulesFile::new(path, judge.clone(), telemetry.metrics.clone()));
        Ok(Self { settings, judge, telemetry, certificates, upstream, rules_file, socket, admin })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Serves until `stop`, and then drains.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        self.announce();
        let (drain, phase) = (Arc::new(Drain::default()), watch::Sender::new(Phase::Serving));
        let reports = self.reports(phase.clone());
        let Self { settings, judge, telemetry, certificates, upstream, rules_file, socket, admin } = self;
        let sides = (upstream.clone(), certificates.store.clone());
        let too_long = async {
            stop.await;
            tracing::info!("draining");
            drain.start();
            phase.send_replace(Phase::Draining);
            sleep(settings.shutdown_timeout).await;
        };
        let serve = async {
            proxy::serve(socket, &settings, judge, sides, drain.clone(), telemetry).await;
            if let Some(port) = settings.shutdown_after {
                // If nothing answers, the other failopen has drained and gone.
                let _ = client::connection::get((Ipv4Addr::LOCALHOST, port).into(), admin::DRAINED).await;
            }
        };
        tokio::select! {
            () = serve => tracing::info!("drained"),
            () = too_long => tracing::warn!(in_flight = drain.calls(), "stopping at FAILOPEN_SHUTDOWN_TIMEOUT"),
            () = admin::serve(admin, reports) => {}
            _ = repeatedly(|| certificates.reload()) => {}
            _ = repeatedly(|| reload(rules_file.clone())), if rules_file.is_some() => {}
            _ = repeatedly(|| upstream.addresses.refresh()) => {}
            _ = repeatedly(|| certificates.probe_if_unknown(&settings)) => {}
        }
        // A preStop that is cut off counts as failed, so let those that are waiting have their answers.
        phase.send_replace(Phase::Drained);
        let _ = timeout(TICK, phase.closed()).await;
    }

    fn reports(&self, phase: watch::Sender<Phase>) -> Admin {
        let (certificates, upstream) = (self.certificates.clone(), self.upstream.clone());
        let (judge, file, may_splice) = (self.judge.clone(), self.rules_file.clone(), self.settings.may_splice());
        let shown = |rule: &serde_json::Value| shorten_tokens(&rule.to_string()).into();
        let health = Box::new(move || Health {
            has_certificate: certificates.current().is_some(),
            may_splice,
            is_unreachable: upstream.is_unreachable(),
            file_rules: judge.file_rules.load().written.iter().map(shown).collect(),
            rules_file_error: file.as_ref().and_then(|file| file.error()),
        });
        let upstream = self.upstream.clone();
        let dial = Box::new(move || {
            let upstream = upstream.clone();
            async move { upstream.test_dial().await.map_err(|error| error.to_string()) }.boxed()
        });
        let settings = self.settings.effective.iter().map(|(name, value)| {
            (name.clone(), if name.ends_with("RULES") { shorten_tokens(value).into() } else { value.clone() })
        });
        let Telemetry { metrics, faults, splices, .. } = self.telemetry.clone();
        let is_status_private = self.settings.is_status_private;
        Admin { phase, is_status_private, health, dial, settings: settings.collect(), metrics, faults, splices }
    }

    fn announce(&self) {
        let [listen, admin] = [&self.socket, &self.admin].map(|socket| Some(socket.local_addr().ok()?.to_string()));
        let (version, policy) = (env!("CARGO_PKG_VERSION"), self.judge.default.name());
        tracing::info!(version, listen, admin, upstream = self.settings.upstream.authority(), policy, "listening");
    }
}

async fn reload(rules_file: Option<Arc<RulesFile>>) {
    let _ = tokio::task::spawn_blocking(move || rules_file.inspect(|file| file.reload())).await;
}

async fn repeatedly<F: Future<Output = ()>>(work: impl Fn() -> F) -> ! {
    loop {
        work().await;
        sleep(TICK).await;
    }
}

// Listening sockets.

fn listen(address: Listen) -> io::Result<TcpListener> {
    let limit = getrlimit(Resource::Nofile);
    // Failing to raise the limit only leaves room for fewer callers.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    match address.ip {
        Some(ip) => bind((ip, address.port).into()),
        None => bind((Ipv6Addr::UNSPECIFIED, address.port).into())
            .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, address.port).into())),
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}
