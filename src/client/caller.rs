//! Calls one webhook as the apiserver would, for a command that makes one call at a time.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST};
use hyper::{Request, Response};
use tokio_rustls::rustls::pki_types::ServerName;

use super::connection::Connection;
use super::dial;
use super::error::{Blame, CallError};
use crate::config::values::Origin;
use crate::tls::{Authority, Calling};
use crate::verdict::Reason;

const MAX_ANSWER: usize = 64 << 20;

pub(crate) struct Caller {
    origin: Origin,
    target: String,
    timeout: Duration,
    tls: (Calling, ServerName<'static>),
    connection: Option<Connection<String>>,
}

impl Caller {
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
        Ok(Self {
            origin,
            target,
            timeout,
            tls: (Calling::new(authority, name.clone(), None)?, name),
            connection: None,
        })
    }

    pub async fn post(&mut self, review: &str) -> Result<Response<Bytes>, CallError> {
        let (timeout, call) = (self.timeout, async {
            match self.send(review).await {
                Err(error) if error.blame == Blame::StaleConnection => self.send(review).await,
                result => result,
            }
        });
        let late = |_| {
            CallError::new(Blame::Webhook, Reason::Timeout, format!("the webhook did not answer within {timeout:?}"))
        };
        tokio::time::timeout(timeout, call).await.map_err(late)?
    }

    async fn send(&mut self, review: &str) -> Result<Response<Bytes>, CallError> {
        let (mut connection, is_reused) = match self.connection.take() {
            Some(connection) => (connection, true),
            None => (self.open().await?, false),
        };
        let request = Request::post(&self.target).header(HOST, self.origin.authority());
        let request = request
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT, "application/json, */*")
            .body(review.to_owned());
        let request = request.map_err(|_| CallError::new(Blame::Us, Reason::Internal, "the URL is unusable"))?;
        let (head, body) = match connection.send(request).await {
            Err(error) if is_reused && !connection.has_heard() => {
                return Err(CallError { blame: Blame::StaleConnection, ..error });
            }
            response => response?.into_parts(),
        };
        let body = Limited::new(body, MAX_ANSWER).collect().await;
        let body = body
            .map_err(|_| CallError::new(Blame::Webhook, Reason::Hangup, "the answer was cut off, or is over 64 MiB"))?;
        self.connection = Some(connection);
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    async fn open(&self) -> Result<Connection<String>, CallError> {
        let stream = dial::tcp(dial::resolve(&self.origin).await?).await?;
        if self.origin.tls {
            Connection::over(dial::handshake(stream, &self.tls.0, self.tls.1.clone()).await?.stream).await
        } else {
            Connection::over(stream).await
        }
    }
}
