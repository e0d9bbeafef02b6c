//! One call to the webhook, within its deadline, and what it came to.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::{Request, Response};
use tokio::time::{Instant, timeout, timeout_at};

use super::body::Body;
use super::buffer::{Buffer, Unfinished};
use super::record::Record;
use super::upstream::{self, CallError};
use super::{Proxy, checks};
use crate::policy::Finding;
use crate::policy::deadline::FLOOR;
use crate::verdict::envelope::{self, Answer};
use crate::verdict::review::Head;
use crate::verdict::{Fault, Reason};

pub(super) struct Called {
    pub finding: Finding,
    /// What forwarding would send.
    pub response: Option<Response<Body>>,
    /// The answer's body, if it was read.
    pub answer: Bytes,
}

impl Called {
    fn without_answer(finding: Finding) -> Self {
        Self { finding, response: None, answer: Bytes::new() }
    }

    fn streamed(finding: Finding, response: Response<Body>) -> Self {
        Self { finding, response: Some(response), answer: Bytes::new() }
    }
}

pub(super) async fn review(proxy: &Arc<Proxy>, request: Request<Body>, head: &Head, record: &mut Record<'_>) -> Called {
    let called = Instant::now();
    record.called = Some(called);
    let wait = proxy.settings.deadline.wait(record.timeout, record.choice.policy);
    // Time spent receiving counts against the apiserver's timeout, but not against the least that the webhook gets.
    let deadline = (record.started + wait).max(called + wait.min(FLOOR));

    // These outlive the call, so that what came of an answer is known when the deadline cuts it off.
    let (mut buffer, mut answered) = (Buffer::new(&proxy.budget), None);
    let queued_at = proxy.upstream.is_backlogged().then(|| proxy.upstream.answers());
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
            let finding = checks::judge(proxy, head, record, &parts, &answer, deadline).await;
            return Called {
                finding,
                response: Some(Response::from_parts(parts, Body::whole(answer.clone()))),
                answer,
            };
        }
        (Ok(Err(Unfinished::Overflow(limit, chunk))), Some((parts, rest, connection))) => {
            let response = Response::from_parts(parts, Body::streamed([answer, chunk], rest, Some(connection)));
            return Called::streamed(Finding::Unjudged(limit.fault("answer")), response);
        }
        (Err(CallError::Ours(fault)), _) => return Called::without_answer(Finding::Unanswerable(fault)),
        (Err(CallError::Webhook(fault)), _) => fault,
        (Ok(_), _) => Fault::plain(Reason::Hangup, "the webhook closed the connection in the middle of its answer"),
    };
    if envelope::may_be_denial(head, Answer::ok(&answer)) || !checks::is_review(&record.request) {
        return Called::without_answer(Finding::Unanswerable(fault));
    }
    Called::without_answer(Finding::NoAnswer(fault))
}

/// Proxies what we do not judge. An error from us could count as an allow, so only the operator's cap applies.
pub(super) async fn pass(proxy: &Proxy, request: Request<Body>, finding: Finding, record: &mut Record<'_>) -> Called {
    record.called = Some(Instant::now());
    let call = upstream::call(proxy, request, record.timeout);
    let result = match proxy.settings.deadline.cap {
        Some(cap) => timeout(cap, call).await.unwrap_or_else(|_| Err(CallError::Webhook(timed_out(cap)))),
        None => call.await,
    };
    record.answered = Some(Instant::now());
    match result {
        Ok((response, connection)) => {
            Called::streamed(finding, response.map(|rest| Body::streamed(Default::default(), rest, Some(connection))))
        }
        Err(CallError::Webhook(fault) | CallError::Ours(fault)) => Called::without_answer(Finding::Unanswerable(fault)),
    }
}

fn timed_out(wait: Duration) -> Fault {
    Fault::plain(Reason::Timeout, format!("the webhook did not answer within {wait:?}"))
}
