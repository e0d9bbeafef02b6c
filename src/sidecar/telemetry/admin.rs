//! The admin port: `/livez`, `/readyz`, `/metrics`, `/status`, `/dial` and `/drained`, over plain HTTP.
//!
//! The whole cluster can reach it, so no request changes anything.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::faults::{Faults, Group};
use super::incident::Incident;
use super::metrics::Metrics;
use super::recent::RecentCalls;
use super::splices::{Splices, Splicing};

/// The kubelet's probes and a few scrapers need far fewer connections, and far shorter heads.
pub(crate) const MAX_CONNECTIONS: usize = 32;
const MAX_HEAD: usize = 32 << 10;
const TEXT: &str = "text/plain; charset=utf-8";
pub(crate) const PRIVATE: &str = "FAILOPEN_STATUS is loopback: run failopen status in the pod\n";

/// Answers once the drain is over. A webhook's preStop asks for it.
pub(crate) const DRAINED: &str = "/drained";
/// The kubelet runs a preStop and signals the other containers at once. If no drain follows, the webhook's container
/// is being restarted alone, and must not be held up.
const DRAIN_STARTS_WITHIN: Duration = Duration::from_secs(2);

/// Dials the webhook, as a connection to the TLS port would, and says whether that succeeded.
pub(crate) const DIAL: &str = "/dial";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Serving,
    Draining,
    Drained,
}

/// The body of `/status`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub version: String,
    pub pid: i32,
    /// `serving`, `splicing`, `waiting for a certificate` or `draining`.
    pub state: String,
    pub webhook_unreachable: bool,
    pub recent_calls: RecentCalls,
    pub workloads: Vec<Group>,
    pub workloads_dropped: u64,
    pub splicing: Vec<Splicing>,
    /// The rules of `RULES_FILE`, each as one line of JSON.
    pub file_rules: Vec<String>,
    pub rules_file_error: Option<String>,
    pub settings: BTreeMap<String, String>,
    /// The last faults, oldest first.
    pub faults: Vec<Incident>,
}

impl Status {
    /// Any JSON object reads as a status, since other releases have other fields. Only a real one has a state.
    pub fn is_whole(&self) -> bool {
        !self.state.is_empty()
    }
}

/// What the admin port reports on.
pub(crate) struct Admin {
    /// Whoever waits for the drain holds a receiver, until it has been answered.
    pub phase: watch::Sender<Phase>,
    pub is_status_private: bool,
    pub health: Box<dyn Fn() -> Health + Send + Sync>,
    /// Dials the webhook. The error says why that failed.
    pub dial: Box<dyn Fn() -> BoxFuture<'static, Result<(), String>> + Send + Sync>,
    pub settings: BTreeMap<String, String>,
    pub metrics: Arc<Metrics>,
    pub faults: Arc<Faults>,
    pub splices: Arc<Splices>,
}

pub(crate) struct Health {
    pub has_certificate: bool,
    pub may_splice: bool,
    pub is_unreachable: bool,
    pub file_rules: Vec<String>,
    pub rules_file_error: Option<String>,
}

impl Admin {
    /// An unready sidecar takes its whole pod out of every Service, so nothing else has a say.
    fn is_ready(&self) -> bool {
        *self.phase.borrow() == Phase::Serving
    }

    fn status(&self) -> Status {
        let (health, splicing) = ((self.health)(), self.splices.report());
        let state = match health {
            _ if !self.is_ready() => "draining",
            Health { has_certificate: false, may_splice: false, .. } => "waiting for a certificate",
            _ if !health.has_certificate || splicing.iter().any(|cause| cause.open > 0) => "splicing",
            _ => "serving",
        };
        let (workloads, workloads_dropped) = self.faults.workloads();
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: rustix::process::getpid().as_raw_nonzero().get(),
            state: state.to_owned(),
            webhook_unreachable: health.is_unreachable,
            recent_calls: self.faults.calls.read(),
            workloads,
            workloads_dropped,
            splicing,
            file_rules: health.file_rules,
            rules_file_error: health.rules_file_error,
            settings: self.settings.clone(),
            faults: self.faults.last(),
        }
    }
}

struct OpenConnection {
    address: IpAddr,
    task: AbortHandle,
    waiting: Weak<DrainWatch>,
}

pub(crate) async fn serve(listener: TcpListener, admin: Admin) {
    let (admin, mut open) = (Arc::new(admin), Vec::<OpenConnection>::new());
    loop {
        let Ok((stream, address)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        open.retain(|connection| !connection.task.is_finished());
        if open.len() >= MAX_CONNECTIONS {
            close_one(&mut open);
        }
        let waiting = Arc::new(DrainWatch::new());
        let (address, weak) = (address.ip(), Arc::downgrade(&waiting));
        let task = tokio::spawn(serve_one(stream, admin.clone(), waiting)).abort_handle();
        open.push(OpenConnection { address, task, waiting: weak });
        // Lets the closed connection give back its descriptor, and the new one be read.
        tokio::task::yield_now().await;
    }
}

/// Closes the oldest connection of the address that has most, so that no pod can shut out the kubelet's probes. A
/// preStop that is cut off lets the webhook stop under its calls, so an address loses those last.
fn close_one(open: &mut Vec<OpenConnection>) {
    let rank = |it: &OpenConnection| {
        let is_waiting = it.waiting.upgrade().is_some_and(|waiting| waiting.get().is_some());
        (Reverse(open.iter().filter(|other| other.address == it.address).count()), is_waiting)
    };
    if let Some((index, _)) = open.iter().enumerate().min_by_key(|(_, it)| rank(it)) {
        open.remove(index).task.abort();
    }
}

/// Set once a connection has asked for [`DRAINED`].
type DrainWatch = OnceLock<watch::Receiver<Phase>>;

async fn serve_one(stream: TcpStream, admin: Arc<Admin>, waiting: Arc<DrainWatch>) {
    let is_local =
        matches!((stream.peer_addr(), stream.local_addr()), (Ok(from), Ok(to)) if is_local(from.ip(), to.ip()));
    let service = service_fn(|request: Request<Incoming>| {
        let (admin, waiting) = (&admin, &waiting);
        async move {
            Ok::<_, Infallible>(match request.uri().path() {
                DRAINED => drained(waiting.get_or_init(|| admin.phase.subscribe()).clone()).await,
                DIAL => match (admin.dial)().await {
                    Ok(()) => respond(StatusCode::OK, TEXT, "ok\n".to_owned()),
                    Err(why) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, why + "\n"),
                },
                "/status" if admin.is_status_private && !is_local => {
                    respond(StatusCode::FORBIDDEN, TEXT, PRIVATE.to_owned())
                }
                path => answer(admin, path),
            })
        }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(10)).max_buf_size(MAX_HEAD);
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}

/// Both ends count, since Istio's proxy passes another pod's request on from 127.0.0.6, to the pod's own address.
fn is_local(from: IpAddr, to: IpAddr) -> bool {
    [from, to].iter().all(|end| end.to_canonical().is_loopback())
}

async fn drained(mut phase: watch::Receiver<Phase>) -> Response<String> {
    let has_started = timeout(DRAIN_STARTS_WITHIN, phase.wait_for(|phase| *phase != Phase::Serving)).await.is_ok();
    let is_over = has_started && phase.wait_for(|phase| *phase == Phase::Drained).await.is_ok();
    let mut response = Response::new(if is_over { "drained\n" } else { "not draining\n" }.to_owned());
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

fn answer(admin: &Admin, path: &str) -> Response<String> {
    let (status, content_type, body) = match path {
        "/readyz" if !admin.is_ready() => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".to_owned()),
        "/livez" | "/readyz" => (StatusCode::OK, TEXT, "ok\n".to_owned()),
        "/metrics" => (StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", admin.metrics.render()),
        "/status" => {
            (StatusCode::OK, "application/json", serde_json::to_string_pretty(&admin.status()).unwrap_or_default())
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "try /livez, /readyz, /metrics or /status\n".to_owned()),
    };
    respond(status, content_type, body)
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_connection_from_loopback_to_loopback_is_local() {
        let is_local = |(from, to): (&str, &str)| super::is_local(from.parse().unwrap(), to.parse().unwrap());
        assert!(
            [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("::ffff:127.0.0.1", "::ffff:127.0.0.1")]
                .into_iter()
                .all(is_local)
        );
        assert!(
            ![("192.0.2.1", "192.0.2.2"), ("127.0.0.6", "192.0.2.2"), ("192.0.2.1", "127.0.0.1")]
                .into_iter()
                .any(is_local)
        );
    }
}
