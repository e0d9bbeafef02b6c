//! The layer that holds a request whole, or streams it if it is past a limit.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::time::timeout;
use tower::{Service, ServiceExt};

use super::body::Body;
use super::budget::{Budget, Held, Unfinished};
use super::call::{Call, Next, Pending, Reply};
use crate::config::CONNECTION_BYTES;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::policy::{Action, Finding, reply};
use crate::verdict::{Fault, Reason};

/// How much of a streamed request is kept, to name it in the log.
const KEPT_START: usize = 2048;

#[derive(Clone)]
pub(super) struct Buffer<S> {
    inner: S,
    budget: Arc<Budget>,
}

impl<S> Buffer<S> {
    pub fn new(inner: S, budget: Arc<Budget>) -> Self {
        Self { inner, budget }
    }
}

impl<S: Next<Reply, Infallible>> Service<Call> for Buffer<S> {
    type Response = Reply;
    type Error = Infallible;
    type Future = Pending<Result<Reply, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut call: Call) -> Self::Future {
        let (mut inner, mut held) = (self.inner.clone(), Held::new(self.budget.clone()));
        // What MAX_CONNECTIONS has no room for comes out of MAX_BUFFERED, so that the two still bound the memory.
        let connection = call.is_past_connection_limit.then(|| Held::set_aside(self.budget.clone(), CONNECTION_BYTES));
        Box::pin(async move {
            let _connection = connection;
            let body = call.request.body_mut();
            let kept = match timeout(LONGEST_TIMEOUT, held.fill(body)).await {
                Ok(Ok(())) => {
                    let whole = held.freeze();
                    *body = Body::whole(whole.clone());
                    whole
                }
                Ok(Err(Unfinished::PastLimit(limit))) => {
                    call.streamed = Some(Box::new(limit.fault("request")));
                    // A copy, so that the permits go as soon as the bytes have been sent.
                    Bytes::copy_from_slice(body.start().get(..KEPT_START).unwrap_or(body.start()))
                }
                Ok(Err(Unfinished::Broken(_))) | Err(_) => return Ok(unfinished()),
            };
            let _ = call.exchange.request.set(kept);
            inner.ready().await?.call(call).await
        })
    }
}

fn unfinished() -> Reply {
    let response = reply::error(&Fault::plain(Reason::Cancelled, "the request did not arrive whole")).map(Body::whole);
    Reply { response, action: Action::Abandon, finding: Finding::Sound(Reason::Cancelled), has_unknown_path: false }
}
