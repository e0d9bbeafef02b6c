//! The path of one request: buffer, choose a policy, call, judge, decide, reply.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{CONTENT_ENCODING, RETRY_AFTER};
use hyper::http::response::Parts;
use hyper::{Method, Request, Response, StatusCode};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::body::{Body, Buffer, Unfinished};
use super::record::Record;
use super::upstream::{self, CallError};
use super::{Proxy, lane, reply};
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::policy::{Action, Choice, Finding, Policy};
use crate::verdict::envelope::{self, Answer, Envelope};
use crate::verdict::review::{Head, Reach, Review};
use crate::verdict::{self, Fault, Options, Reason, Schemas, json};

/// A check that is still queued at the deadline gets this much longer; then its answer is forwarded.
const GRACE: Duration = Duration::from_millis(200);

/// What a call came to.
struct Called {
    finding: Finding,
    /// What forwarding would send.
    response: Option<Response<Body>>,
    /// The answer's body, if it was read.
    answer: Bytes,
}

impl Called {
    fn without_answer(finding: Finding) -> Self {
        Self { finding, response: None, answer: Bytes::new() }
    }
}

pub(super) async fn handle(proxy: &Arc<Proxy>, request: Request<Incoming>) -> Response<Body> {
    let mut record = Record::start(proxy, request.uri());
    let (parts, mut incoming) = request.into_parts();
    let mut buffer = Buffer::new(&proxy.budget);
    let filled = tokio::select! {
        biased;
        filled = buffer.fill(&mut incoming) => filled,
        () = too_slow(proxy) => Err(Unfinished::Broken),
    };
    let body = buffer.freeze();
    record.received = Some(Instant::now());

    let head = (filled.is_ok() && parts.method == Method::POST).then(|| Head::read(&body)).flatten();
    let called = match (filled, &head) {
        (Err(Unfinished::Broken), _) => {
            return reply::error(&Fault::plain(Reason::Cancelled, "the request did not arrive whole"));
        }
        (Err(Unfinished::Overflow(reason, chunk)), _) => {
            // A copy of the start, so that the share of the budget goes as soon as the bytes have been sent.
            record.request = Bytes::copy_from_slice(body.get(..4096).unwrap_or(&body));
            record.is_hook = parts.method == Method::POST;
            let request = Request::from_parts(parts, Body::streamed([body, chunk], incoming, None));
            Box::pin(pass(proxy, request, unjudged(reason, "request"), &mut record)).await
        }
        (Ok(()), None) => {
            let request = Request::from_parts(parts, Body::whole(body));
            Box::pin(pass(proxy, request, Finding::Sound(Reason::NotReview), &mut record)).await
        }
        (Ok(()), Some(head)) => {
            (record.request, record.is_hook) = (body.clone(), true);
            record.choice = choose(proxy, &parts.uri, &body).await;
            review(proxy, Request::from_parts(parts, Body::whole(body)), head, &mut record).await
        }
    };
    record.is_hook &= called.response.as_ref().is_none_or(|response| response.status() != StatusCode::NOT_FOUND);

    let Called { finding, response, answer } = called;
    let action = record.choice.policy.action(&finding);
    let response = match (action, &finding, finding.fault(), &head) {
        (Action::Repair, Finding::BadAnswer { fault, mended }, _, Some(head)) => {
            Some(reply::allow(head, &answer, fault, mended.as_deref()))
        }
        (Action::Allow, _, Some(fault), Some(head)) => Some(reply::allow(head, &answer, fault, None)),
        (Action::Error, _, Some(fault), _) => Some(reply::error(fault)),
        _ => response,
    };
    record.ending = Some((action, finding));
    response.unwrap_or_else(|| reply::error(&Fault::plain(Reason::Internal, "there is no answer to forward")))
}

/// Returns when a request that is still arriving has outlived any apiserver's patience, or is in others' way.
async fn too_slow(proxy: &Proxy) {
    sleep(Duration::from_secs(2)).await;
    let _ = timeout(2 * LONGEST_TIMEOUT, proxy.lifecycle.until(|state| state.crowded)).await;
}

async fn choose(proxy: &Arc<Proxy>, uri: &hyper::Uri, body: &Bytes) -> Choice {
    let policies = &proxy.settings.judging.policies;
    if policies.rules.is_empty() && proxy.cluster.is_none() {
        return policies.fallback();
    }
    let (shared, uri, text) = (proxy.clone(), uri.clone(), body.clone());
    let chosen = proxy.lane.run(lane::is_heavy_text(body), move || {
        let (policies, text) = (&shared.settings.judging.policies, json::lossy(&text));
        let review = Review::read(&text, policies.rules.reach()).ok()?;
        shared.cluster.iter().for_each(|cluster| cluster.notice(&review.gvk()));
        Some(policies.choose(uri.path(), &review))
    });
    // A review that is too deep for the rules must not slip past a stricter one.
    let strictest = if policies.rules.is_empty() { policies.default } else { Policy::Fail };
    chosen.await.ok().flatten().unwrap_or(Choice { policy: strictest, rule: None })
}

/// Proxies what we do not judge. An error from us could count as an allow, so only the operator's cap applies.
async fn pass(proxy: &Proxy, request: Request<Body>, finding: Finding, record: &mut Record<'_>) -> Called {
    record.called = Some(Instant::now());
    let cap = proxy.settings.deadline.cap;
    let call = upstream::call(proxy, request, record.timeout);
    let result = match cap {
        Some(cap) => timeout(cap, call).await.unwrap_or_else(|_| Err(CallError::Webhook(timed_out(cap)))),
        None => call.await,
    };
    record.answered = Some(Instant::now());
    match result {
        Ok((response, connection)) => {
            let response = response.map(|rest| Body::streamed(Default::default(), rest, Some(connection)));
            Called { finding, response: Some(response), answer: Bytes::new() }
        }
        Err(CallError::Webhook(fault) | CallError::Ours(fault)) => Called::without_answer(Finding::Unanswerable(fault)),
    }
}

async fn review(proxy: &Arc<Proxy>, request: Request<Body>, head: &Head, record: &mut Record<'_>) -> Called {
    let called = Instant::now();
    record.called = Some(called);
    let wait = proxy.settings.deadline.wait(record.timeout, record.choice.policy);
    // Time spent receiving counts against the apiserver's timeout, but not against the least that the webhook gets.
    let deadline = (record.started + wait).max(called + wait.min(Duration::from_millis(1500)));

    let (mut buffer, mut answered) = (Buffer::new(&proxy.budget), None);
    let queued_at = (proxy.upstream.turns.available_permits() == 0).then(|| proxy.upstream.answers());
    let call = timeout_at(deadline, async {
        let _turn = proxy.upstream.turns.acquire().await;
        let (response, connection) = upstream::call(proxy, request, wait).await?;
        let (parts, rest) = response.into_parts();
        let (_, rest, _) = answered.insert((parts, rest, connection));
        Ok(buffer.fill(rest).await)
    });
    let result = call.await.unwrap_or_else(|_| match queued_at {
        // Time lost in our queue, while the webhook was answering others, must not buy an allow.
        Some(answers) if answers != proxy.upstream.answers() => Err(CallError::Ours(timed_out(wait))),
        _ => Err(CallError::Webhook(timed_out(wait))),
    });
    record.answered = Some(Instant::now());
    let answer = buffer.freeze();

    let fault = match (result, answered) {
        (Ok(Ok(())), Some((parts, _, connection))) => {
            connection.release();
            let judged = timeout_at(deadline + GRACE, judge(proxy, head, record, &parts, &answer)).await;
            let judged =
                judged.unwrap_or_else(|_| Err(Fault::plain(Reason::CheckLimit, "the checks ran past the deadline")));
            let finding = confirmed(judged.unwrap_or_else(Finding::Unjudged), &record.request);
            return Called {
                finding,
                response: Some(Response::from_parts(parts, Body::whole(answer.clone()))),
                answer,
            };
        }
        (Ok(Err(Unfinished::Overflow(reason, chunk))), Some((parts, rest, connection))) => {
            let response = Response::from_parts(parts, Body::streamed([answer, chunk], rest, Some(connection)));
            return Called { finding: unjudged(reason, "answer"), response: Some(response), answer: Bytes::new() };
        }
        (Err(CallError::Ours(fault)), _) => return Called::without_answer(Finding::Unanswerable(fault)),
        (Err(CallError::Webhook(fault)), _) => fault,
        (Ok(_), _) => Fault::plain(Reason::Hangup, "the webhook closed the connection in the middle of its answer"),
    };
    Called::without_answer(match envelope::may_be_denial(head, Answer::ok(&answer)) {
        true => Finding::Unanswerable(fault),
        false => confirmed(Finding::NoAnswer(fault), &record.request),
    })
}

async fn judge(
    proxy: &Arc<Proxy>,
    head: &Head,
    record: &Record<'_>,
    parts: &Parts,
    answer: &Bytes,
) -> Result<Finding, Fault> {
    let (status, retry_after) = (parts.status.as_u16(), parts.headers.contains_key(RETRY_AFTER));
    let compressed = parts.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity");
    let (head, body) = (head.clone(), answer.clone());
    let read = move || -> Envelope { envelope::read(&head, Answer { status, retry_after, compressed, body: &body }) };
    let envelope = proxy.lane.run(lane::is_heavy_text(answer), read).await?;

    let patch = match Finding::of_envelope(envelope, proxy.settings.judging.policies.error_codes(record.choice)) {
        Ok(finding) => return Ok(finding),
        Err(patch) => patch,
    };
    let heavy = lane::is_heavy_text(&record.request) || lane::is_heavy_patch(&patch);
    let (shared, request, policy) = (proxy.clone(), record.request.clone(), record.choice.policy);
    let check = move || {
        let (judging, schemas) =
            (&shared.settings.judging, shared.cluster.as_ref().map(|cluster| cluster as &dyn Schemas));
        verdict::judge(
            &request,
            &patch,
            Options { checks: judging.checks, repair: judging.repair && policy != Policy::Fail, schemas },
        )
    };
    proxy.lane.run(heavy, check).await.map(Finding::of_verdict)
}

/// Only a review's first bytes have been read so far. Nothing is allowed for a body that merely starts like one.
fn confirmed(finding: Finding, request: &[u8]) -> Finding {
    let is_review = || Review::read(&json::lossy(request), Reach::Attributes).is_ok();
    match finding {
        Finding::NoAnswer(fault) if !is_review() => Finding::Unanswerable(fault),
        Finding::FailedCall(_) if !is_review() => Finding::Sound(Reason::NotReview),
        other => other,
    }
}

fn unjudged(reason: Reason, what: &str) -> Finding {
    let limit = if reason == Reason::TooLarge { "FAILOPEN_MAX_BODY" } else { "FAILOPEN_MAX_BUFFERED" };
    Finding::Unjudged(Fault::plain(reason, format!("the {what} passed {limit}, and was streamed unjudged")))
}

fn timed_out(wait: Duration) -> Fault {
    Fault::plain(Reason::Timeout, format!("the webhook did not answer within {wait:?}"))
}
