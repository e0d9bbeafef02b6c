//! The layer that gives up on the webhook in time to tell the caller.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use hyper::Response;
use tokio::time::{Instant, sleep_until};
use tower::Service;

use super::body::Body;
use super::call::{Call, Exchange, Next, Pending};
use crate::client::{Blame, CallError};
use crate::policy::deadline::{Deadline, FLOOR};
use crate::verdict::Reason;

#[derive(Clone)]
pub(super) struct WithDeadline<S> {
    inner: S,
    deadline: Deadline,
}

/// An answer whose head has come. Its body has until the same deadline.
pub(super) struct Answering {
    pub response: Response<Body>,
    pub expiry: Pending<CallError>,
}

impl<S> WithDeadline<S> {
    pub fn new(inner: S, deadline: Deadline) -> Self {
        Self { inner, deadline }
    }
}

impl<S: Next<Response<Body>, CallError>> Service<Call> for WithDeadline<S> {
    type Response = Answering;
    type Error = CallError;
    type Future = Pending<Result<Answering, CallError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), CallError>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, call: Call) -> Self::Future {
        let called = *call.exchange.called.get_or_init(Instant::now);
        let mut expiry: Pending<_> = Box::pin(expire(self.deadline, call.exchange.clone(), called));
        let answering = self.inner.call(call);
        Box::pin(async move {
            tokio::select! {
                biased;
                response = answering => Ok(Answering { response: response?, expiry }),
                error = &mut expiry => Err(error),
            }
        })
    }
}

async fn expire(deadline: Deadline, exchange: Arc<Exchange>, called: Instant) -> CallError {
    let (wait, at) = match (exchange.choice.wait().await, deadline.cap) {
        (Some(choice), _) => {
            let wait = deadline.with_margin(choice.margin()).wait(exchange.timeout, choice.policy);
            // Time spent receiving counts against the apiserver's timeout, but not against the least that the webhook
            // gets.
            (wait, (exchange.arrived + wait).max(called + wait.min(FLOOR)))
        }
        // An error from us could count as an allow, so only the operator's cap applies to what we do not judge.
        (None, Some(cap)) => (cap, called + cap),
        (None, None) => std::future::pending().await,
    };
    sleep_until(at).await;
    if exchange.delayed_by_us.load(Relaxed) {
        let problem = "the call was held up for a file descriptor, a local port or DNS";
        return CallError::new(Blame::Us, Reason::Internal, problem);
    }
    CallError::new(Blame::Webhook, Reason::Timeout, format!("the webhook did not answer within {wait:?}"))
}
