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

use super::Incident;

/// The body of `/status`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub version: String,
    /// `serving`, `splicing`, `waiting for a certificate` or `draining`.
    pub state: String,
    pub webhook_unreachable: bool,
    pub settings: BTreeMap<String, String>,
    /// Oldest first.
    pub faults: Vec<Incident>,
}

/// What the admin port reports on.
pub(crate) trait Observed: Send + Sync + 'static {
    fn is_ready(&self) -> bool;
    fn metrics(&self) -> String;
    fn status(&self) -> Status;
}

pub(crate) async fn serve(listener: TcpListener, observed: Arc<impl Observed>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let observed = observed.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(&*observed, request.uri().path())))
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(10));
        tokio::spawn(builder.serve_connection(TokioIo::new(stream), service));
    }
}

fn answer(observed: &impl Observed, path: &str) -> Response<String> {
    const TEXT: &str = "text/plain; charset=utf-8";
    let (status, content_type, body) = match path {
        "/readyz" if !observed.is_ready() => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".to_owned()),
        "/livez" | "/readyz" => (StatusCode::OK, TEXT, "ok\n".to_owned()),
        "/metrics" => (StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", observed.metrics()),
        "/status" => {
            (StatusCode::OK, "application/json", serde_json::to_string_pretty(&observed.status()).unwrap_or_default())
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "try /livez, /readyz, /metrics or /status\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
