//! When to send a request once more: a pooled connection closed under it, before any byte of an answer.

use std::future::{Ready, ready};

use hyper::Request;
use prometheus_client::metrics::counter::Counter;
use tower::retry::Policy;

use super::body::Body;
use super::call::Call;
use crate::client::{Blame, CallError};

#[derive(Clone)]
pub(super) struct IfStale {
    retries: Counter,
}

impl IfStale {
    pub fn new(retries: Counter) -> Self {
        Self { retries }
    }
}

impl<T> Policy<Call, T, CallError> for IfStale {
    type Future = Ready<()>;

    fn retry(&mut self, call: &mut Call, result: &mut Result<T, CallError>) -> Option<Ready<()>> {
        result.as_ref().err().filter(|error| error.blame == Blame::StaleConnection)?;
        tracing::debug!("a pooled connection closed: sending the request on a new one");
        self.retries.inc();
        call.needs_new_connection = true;
        Some(ready(()))
    }

    fn clone_request(&mut self, call: &Call) -> Option<Call> {
        let body = call.request.body().held().filter(|_| !call.needs_new_connection)?;
        let mut request = Request::new(Body::whole(body.clone()));
        *request.method_mut() = call.request.method().clone();
        *request.uri_mut() = call.request.uri().clone();
        *request.headers_mut() = call.request.headers().clone();
        Some(Call { request, exchange: call.exchange.clone(), streamed: None, ..*call })
    }
}
