//! The layer that counts and logs each request.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::{Method, Response};
use tokio::time::Instant;
use tower::Service;

use super::body::Body;
use super::call::{Call, Exchange, Next, Pending, Reply};
use crate::policy::{Action, Finding, Judge};
use crate::telemetry::{About, Faults, Incident, Metrics};
use crate::verdict::{Fault, Reason};

#[derive(Clone)]
pub(super) struct Observe<S> {
    inner: S,
    state: Arc<State>,
}

struct State {
    metrics: Arc<Metrics>,
    faults: Arc<Faults>,
    judge: Arc<Judge>,
}

/// Written when it is dropped, so that a caller that hangs up is counted too.
struct Record {
    state: Arc<State>,
    exchange: Arc<Exchange>,
    may_be_hook: bool,
    ending: Option<(Action, Finding)>,
}

impl<S> Observe<S> {
    pub fn new(inner: S, metrics: Arc<Metrics>, faults: Arc<Faults>, judge: Arc<Judge>) -> Self {
        Self { inner, state: Arc::new(State { metrics, faults, judge }) }
    }
}

impl<S: Next<Reply, Infallible>> Service<Call> for Observe<S> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Pending<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, call: Call) -> Self::Future {
        self.state.metrics.in_flight.inc();
        let may_be_hook = call.request.method() == Method::POST;
        let record = Record { state: self.state.clone(), exchange: call.exchange.clone(), may_be_hook, ending: None };
        let replying = self.inner.call(call);
        Box::pin(async move { replying.await.map(|reply| record.end(reply)) })
    }
}

impl Record {
    fn end(mut self, Reply { response, action, finding, has_unknown_path }: Reply) -> Response<Body> {
        self.may_be_hook &= !has_unknown_path;
        self.ending = Some((action, finding));
        response
    }

    /// The apiserver rounds its timeout up, so a hang-up in the last second is that timeout.
    fn abandoned(&self) -> Finding {
        let Exchange { called, arrived, timeout, .. } = &*self.exchange;
        if called.get().is_some() && arrived.elapsed() + Duration::from_secs(1) >= *timeout {
            Finding::NoAnswer(Fault::plain(Reason::Timeout, "the caller timed out waiting for the webhook"))
        } else {
            Finding::Sound(Reason::Cancelled)
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let (action, finding) = self.ending.take().unwrap_or_else(|| (Action::Abandon, self.abandoned()));
        let (State { metrics, faults, judge }, exchange) = (&*self.state, &*self.exchange);
        let choice = exchange.choice.get().and_then(Option::as_ref);
        let is_hook = self.may_be_hook && (choice.is_some() || matches!(finding, Finding::Unjudged(_)));

        metrics.in_flight.dec();
        metrics.count(&exchange.path, is_hook, action.outcome(), finding.reason());
        if let Some(&called) = exchange.called.get() {
            let now = Instant::now();
            let answered = *exchange.answered.get().unwrap_or(&now);
            metrics.webhook_seconds.observe((answered - called).as_secs_f64());
            metrics.own_seconds.observe((now - answered).as_secs_f64());
        }
        let about = || About::new(&exchange.path, exchange.request.get().map_or(&[][..], |request| request));
        if let removed @ [_, ..] = finding.removed() {
            let _span = exchange.span().enter();
            metrics.count_removed(&exchange.path, removed);
            faults.report_removed(about, removed);
        } else if let Some(fault) = finding.fault() {
            let choice = &choice.cloned().unwrap_or_else(|| judge.fallback());
            let _span = exchange.span().enter();
            faults.report(fault.reason, Incident::new(about(), choice, action, fault));
        } else if tracing::enabled!(tracing::Level::DEBUG) {
            let _span = exchange.span().enter();
            tracing::debug!(outcome = action.outcome(), reason = finding.reason().label(), "answered");
        }
    }
}
