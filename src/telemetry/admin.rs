//! The admin port: `/livez`, `/readyz`, `/metrics` and `/status`, over plain HTTP.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use super::faults::{Faults, Incident};
use super::metrics::Metrics;
use super::splices::{Splices, Splicing};

/// The body of `/status`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub version: String,
    /// `serving`, `splicing`, `waiting for a certificate` or `draining`.
    pub state: String,
    pub webhook_unreachable: bool,
    pub splicing: Vec<Splicing>,
    pub settings: BTreeMap<String, String>,
    /// Oldest first.
    pub faults: Vec<Incident>,
}

/// What the admin port reports on.
pub(crate) struct Admin {
    pub condition: Box<dyn Fn() -> Condition + Send + Sync>,
    pub settings: BTreeMap<String, String>,
    pub metrics: Arc<Metrics>,
    pub faults: Arc<Faults>,
    pub splices: Arc<Splices>,
}

pub(crate) struct Condition {
    pub is_draining: bool,
    pub has_certificate: bool,
    pub may_splice: bool,
    pub is_unreachable: bool,
}

impl Admin {
    /// An unready sidecar takes its whole pod out of every Service, so nothing else has a say.
    fn is_ready(&self) -> bool {
        !(self.condition)().is_draining
    }

    fn status(&self) -> Status {
        let (condition, splicing) = ((self.condition)(), self.splices.report());
        let state = match condition {
            Condition { is_draining: true, .. } => "draining",
            Condition { has_certificate: false, may_splice: false, .. } => "waiting for a certificate",
            _ if !condition.has_certificate || splicing.iter().any(|cause| cause.open > 0) => "splicing",
            _ => "serving",
        };
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            state: state.to_owned(),
            webhook_unreachable: condition.is_unreachable,
            splicing,
            settings: self.settings.clone(),
            faults: self.faults.last(),
        }
    }
}

pub(crate) async fn serve(listener: TcpListener, admin: Admin) {
    let admin = Arc::new(admin);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let admin = admin.clone();
        let service =
            service_fn(move |request| std::future::ready(Ok::<_, Infallible>(answer(&admin, request.uri().path()))));
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(10));
        tokio::spawn(builder.serve_connection(TokioIo::new(stream), service));
    }
}

fn answer(admin: &Admin, path: &str) -> Response<String> {
    const TEXT: &str = "text/plain; charset=utf-8";
    let (status, content_type, body) = match path {
        "/readyz" if !admin.is_ready() => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".to_owned()),
        "/livez" | "/readyz" => (StatusCode::OK, TEXT, "ok\n".to_owned()),
        "/metrics" => (StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", admin.metrics.render()),
        "/status" => {
            (StatusCode::OK, "application/json", serde_json::to_string_pretty(&admin.status()).unwrap_or_default())
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "try /livez, /readyz, /metrics or /status\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
