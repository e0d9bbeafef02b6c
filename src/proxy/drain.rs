//! The drain at shutdown, and the layer that asks callers to leave meanwhile.
//!
//! The apiserver stays on a kept-alive connection whatever it gets there. Only a close makes it dial another replica.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::header::{CONNECTION, HeaderValue};
use tokio::sync::SetOnce;
use tower::Service;

use super::activity::Activity;
use super::call::{Call, Next, Pending, Reply};

#[derive(Default)]
pub(crate) struct Drain {
    started: SetOnce<()>,
    /// Of all callers, spliced ones included.
    pub(super) activity: Arc<Activity>,
}

impl Drain {
    pub fn start(&self) {
        let _ = self.started.set(());
    }

    pub fn has_started(&self) -> bool {
        self.started.initialized()
    }

    pub fn calls(&self) -> usize {
        self.activity.calls()
    }

    /// Returns once the drain has started, and nothing has happened for `delay`.
    pub(super) async fn quiet_for(&self, delay: Duration) {
        self.started.wait().await;
        self.activity.idle(|| delay).await;
    }
}

#[derive(Clone)]
pub(super) struct CloseWhileDraining<S> {
    inner: S,
    drain: Arc<Drain>,
}

impl<S> CloseWhileDraining<S> {
    pub fn new(inner: S, drain: Arc<Drain>) -> Self {
        Self { inner, drain }
    }
}

impl<S: Next<Reply, Infallible>> Service<Call> for CloseWhileDraining<S> {
    type Response = Reply;
    type Error = Infallible;
    type Future = Pending<Result<Reply, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, call: Call) -> Self::Future {
        let (drain, busy, replying) = (self.drain.clone(), self.drain.activity.begin(), self.inner.call(call));
        Box::pin(async move {
            let (_busy, mut reply) = (busy, replying.await?);
            if drain.has_started() {
                reply.response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok(reply)
        })
    }
}
