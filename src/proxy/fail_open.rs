//! The layer that judges what the webhook did, and turns errors into responses.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::{Method, Response, StatusCode};
use tokio::time::Instant;
use tower::Service;
use tracing::{Instrument, Level, Span};

use super::body::Body;
use super::budget::{Budget, Held, Unfinished};
use super::call::{Call, Exchange, Next, Pending, Reply};
use super::checks::Checks;
use super::deadline::Answering;
use crate::client::{Blame, CallError};
use crate::policy::reply::Patch;
use crate::policy::{Action, Finding, Judge, Policy, Subject, Work, reply};
use crate::telemetry::captures::Captures;
use crate::verdict::envelope::Remarks;
use crate::verdict::review::Head;
use crate::verdict::{Fault, Reason, printable};

#[derive(Clone)]
pub(super) struct FailOpen<S> {
    inner: S,
    state: Arc<State>,
}

struct State {
    judge: Arc<Judge>,
    budget: Arc<Budget>,
    checks: Checks,
    captures: Option<Arc<Captures>>,
}

/// What came of a call.
enum Came {
    Whole(Response<Body>),
    Streamed(Response<Body>, Fault),
    /// With as much of the answer's body as had arrived.
    Failed(CallError, Bytes),
}

impl<S> FailOpen<S> {
    pub fn new(inner: S, judge: Arc<Judge>, budget: Arc<Budget>, captures: Option<Arc<Captures>>) -> Self {
        Self { inner, state: Arc::new(State { judge, budget, checks: Checks::new(), captures }) }
    }
}

impl<S: Next<Answering, CallError>> Service<Call> for FailOpen<S> {
    type Response = Reply;
    type Error = Infallible;
    type Future = Pending<Result<Reply, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut call: Call) -> Self::Future {
        let (state, exchange, streamed) = (self.state.clone(), call.exchange.clone(), call.streamed.take());
        let request =
            call.request.body().held().filter(|_| streamed.is_none() && call.request.method() == Method::POST);
        let request = request.cloned();
        // The layers below log about a review only at this level.
        let span = if tracing::enabled!(Level::DEBUG) { exchange.span().clone() } else { Span::none() };
        let answering = self.inner.call(call);
        let judged = async move {
            // The rules are applied while the webhook works, so a large review waits for no other.
            let (subject, answering) = tokio::join!(biased; state.read(&exchange, request), answering);
            let reply = match (subject, streamed) {
                (Ok(Some(subject)), _) => state.judge(&exchange, &subject, answering).await,
                (Err(fault), _) => pass(answering, Finding::Unjudged(fault)),
                (Ok(None), Some(limit)) => pass(answering, Finding::Unjudged(*limit)),
                (Ok(None), None) => pass(answering, Finding::Sound(Reason::NotReview)),
            };
            exchange.answered.get_or_init(Instant::now);
            Ok(reply)
        };
        Box::pin(judged.instrument(span))
    }
}

impl State {
    async fn read(&self, exchange: &Exchange, request: Option<Bytes>) -> Result<Option<Subject<Bytes>>, Fault> {
        let read = || request.map_or(Work::Done(None), |request| self.judge.read(&exchange.path, request));
        let subject = self.checks.run(checks_end(exchange), read).await;
        let review = subject.as_ref().ok().and_then(Option::as_ref);
        if let Some(review) = review.filter(|review| Head::from_first_bytes(&review.request).is_none()) {
            exchange.span().record("uid", printable(&review.head.uid, 253));
        }
        let _ = exchange.choice.set(review.map(|review| review.choice.clone()));
        subject
    }

    async fn judge(
        &self,
        exchange: &Exchange,
        subject: &Subject<Bytes>,
        answering: Result<Answering, CallError>,
    ) -> Reply {
        let came = match answering {
            Ok(answering) => self.receive(answering).await,
            Err(error) => Came::Failed(error, Bytes::new()),
        };
        exchange.answered.get_or_init(Instant::now);
        let (finding, response) = self.examine(subject, came, checks_end(exchange)).await;

        let answer = response.as_ref().and_then(|response| response.body().held());
        if let Some((captures, answer)) = self.captures.as_ref().zip(answer).filter(|_| finding.reason().is_bad_patch())
        {
            captures.offer(&subject.request, answer);
        }
        let action = subject.choice.policy.action(&finding);
        let (Action::Allow | Action::Repair, Some(fault)) = (action, finding.fault()) else {
            return forward_or_fail(action, finding, response);
        };
        let (answer, end) =
            (answer.cloned().unwrap_or_default(), checks_end(exchange).max(Instant::now() + ALLOW_GRACE / 4));
        let remarks = self.checks.run(end, || Work::on(answer, Remarks::read)).await.unwrap_or_default();
        let mark = self.checks.run(end, || Judge::mark(subject, fault.reason)).await.unwrap_or_default();
        let patch = finding.mended().map(Patch::Mended).or(mark.as_deref().map(Patch::Mark));
        let allow = reply::allow(&subject.head, remarks, fault, patch).map(Body::whole);
        Reply { response: allow, action, finding, has_unknown_path: is_not_found(response.as_ref()) }
    }

    async fn receive(&self, Answering { mut response, expiry }: Answering) -> Came {
        let mut held = Held::new(self.budget.clone());
        let filled = tokio::select! {
            biased;
            filled = held.fill(response.body_mut()) => filled,
            error = expiry => Err(Unfinished::Broken(error)),
        };
        match filled {
            Ok(()) => Came::Whole(response.map(|_| Body::whole(held.freeze()))),
            Err(Unfinished::PastLimit(limit)) => Came::Streamed(response, limit.fault("answer")),
            Err(Unfinished::Broken(error)) => Came::Failed(error, held.freeze()),
        }
    }

    async fn examine(&self, subject: &Subject<Bytes>, came: Came, end: Instant) -> (Finding, Option<Response<Body>>) {
        match came {
            Came::Whole(response) => {
                let answer = reply::answer(&response, response.body().held().cloned().unwrap_or_default());
                let may_have_patch = memchr::memmem::find(&answer.body, br#""patch""#).is_some();
                let_others_run(may_have_patch).await;
                let finding = self.checks.run(end, || self.judge.examine(subject, answer)).await;
                let_others_run(may_have_patch).await;
                (finding.unwrap_or_else(Finding::Unjudged), Some(response))
            }
            Came::Streamed(response, limit) => (Finding::Unjudged(limit), Some(response)),
            Came::Failed(CallError { blame: Blame::Webhook, fault }, partial) => {
                // The deadline may have come, and an allow still has to be sent.
                let end = end.max(Instant::now() + ALLOW_GRACE);
                let finding = self.checks.run(end, || Judge::examine_failure(subject, *fault.clone(), partial)).await;
                (finding.unwrap_or(Finding::Unanswerable(*fault)), None)
            }
            Came::Failed(ours, _) => (Finding::Unanswerable(*ours.fault), None),
        }
    }
}

/// Goes to the back of the run queue, so that patches that came together are judged in a row, with warm caches.
/// `yield_now` would poll the sockets first, which costs a system call.
async fn let_others_run(is_worth_it: bool) {
    let mut has_yielded = !is_worth_it;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Under Ignore, the deadline leaves at least a quarter of a second.
const ALLOW_GRACE: Duration = Duration::from_millis(200);

/// When checks that are still waiting give way to the answer. The apiserver rounds its timeout up to a second.
fn checks_end(exchange: &Exchange) -> Instant {
    exchange.arrived + exchange.timeout.saturating_sub(Duration::from_secs(1)).max(exchange.timeout / 2)
}

/// For a request that is not ours to judge.
fn pass(answering: Result<Answering, CallError>, finding: Finding) -> Reply {
    let (finding, response) = match answering {
        Ok(answering) => (finding, Some(answering.response)),
        Err(error) => (Finding::Unanswerable(*error.fault), None),
    };
    forward_or_fail(Policy::Fail.action(&finding), finding, response)
}

fn forward_or_fail(action: Action, finding: Finding, response: Option<Response<Body>>) -> Reply {
    let has_unknown_path = is_not_found(response.as_ref());
    let response = response.filter(|_| action == Action::Forward).unwrap_or_else(|| match finding.fault() {
        Some(fault) => reply::error(fault).map(Body::whole),
        None => reply::error(&Fault::plain(Reason::Internal, "there is no answer to forward")).map(Body::whole),
    });
    Reply { response, action, finding, has_unknown_path }
}

fn is_not_found(response: Option<&Response<Body>>) -> bool {
    response.is_some_and(|response| response.status() == StatusCode::NOT_FOUND)
}
