//! Calls one webhook as the apiserver would, one call at a time.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST};
use hyper::{Request, Response};
use tokio::sync::OnceCell;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::sidecar::client::{Blame, CallError, Caller, Upstream};
use crate::sidecar::config::values::Origin;
use crate::sidecar::tls::{Authority, ClientTls};
use crate::verdict::Reason;

const MAX_ANSWER: usize = 64 << 20;
const DIAL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct WebhookClient {
    upstream: Upstream,
    resolved: OnceCell<()>,
    target: String,
    timeout: Duration,
}

impl WebhookClient {
    /// With no `authority`, the webhook is not verified.
    pub fn new(
        origin: Origin,
        path: &str,
        name: &str,
        authority: Option<Authority>,
        timeout: Duration,
    ) -> Result<Self, String> {
        let name = ServerName::try_from(name.to_lowercase()).map_err(|_| format!("{name:?} is not a host name"))?;
        let target = format!("{path}?timeout={}s", timeout.as_secs_f64().ceil());
        target.parse::<hyper::Uri>().map_err(|_| "the URL's path has a character that must be escaped")?;
        let tls = Arc::new(ArcSwapOption::from_pointee(ClientTls::new(authority, name.clone(), None)?));
        Ok(Self { upstream: Upstream::new(origin, name, false, tls), resolved: OnceCell::new(), target, timeout })
    }

    /// Dials until the webhook listens, or `limit` has passed. The calls that follow report any other trouble.
    pub async fn wait_until_listening(&self, limit: Duration) {
        let is_up = async || {
            self.upstream.addresses.refresh().await;
            let dialled = self.upstream.dial::<String>(&Caller::default(), Default::default()).await;
            dialled.err().is_none_or(|error| matches!(error.blame, Blame::Tls | Blame::Untrusted))
        };
        let wait = async {
            while !is_up().await {
                tokio::time::sleep(DIAL_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(limit, wait).await;
    }

    pub(super) async fn post(&self, review: &str) -> Result<Response<Bytes>, CallError> {
        tokio::time::timeout(self.timeout, self.send(review)).await.map_err(|_| CallError::timed_out(self.timeout))?
    }

    /// Each call has a connection of its own, so that none can race with the close of the one before.
    async fn send(&self, review: &str) -> Result<Response<Bytes>, CallError> {
        self.resolved.get_or_init(|| self.upstream.addresses.refresh()).await;
        let mut connection = self.upstream.dial(&Caller::default(), Default::default()).await?;
        let request = Request::post(&self.target)
            .header(HOST, self.upstream.origin.authority())
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT, "application/json, */*")
            .body(review.to_owned());
        let request = request.map_err(|_| CallError::new(Blame::Us, Reason::Internal, "the URL is unusable"))?;
        let (head, body) = connection.send(request).await.map_err(|failure| failure.error)?.into_parts();
        let body = Limited::new(body, MAX_ANSWER).collect().await;
        let body = body
            .map_err(|_| CallError::new(Blame::Webhook, Reason::Hangup, "the answer was cut off, or is over 64 MiB"))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}
