//! The path of one request: buffer, choose a policy, call, judge, decide, reply.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::{Method, Request, Response, StatusCode};
use tokio::time::{Instant, sleep, timeout};

use super::body::Body;
use super::buffer::{Buffer, Unfinished};
use super::call::{self, Called};
use super::record::Record;
use super::{Proxy, checks, reply};
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::policy::{Action, Finding};
use crate::verdict::review::Head;
use crate::verdict::{Fault, Reason};

/// A request that has been arriving for this long is closed if descriptors run short.
const SLOW: Duration = Duration::from_secs(2);
/// How much of a streamed request is kept, to name it in the log.
const KEPT_START: usize = 4096;

pub(super) async fn handle(proxy: &Arc<Proxy>, request: Request<Incoming>, arrived: Instant) -> Response<Body> {
    let mut record = Record::start(proxy, request.uri(), arrived);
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
        (Ok(()), Some(head)) => {
            (record.request, record.is_hook) = (body.clone(), true);
            record.choice = checks::choose(proxy, &parts.uri, &body).await;
            call::review(proxy, Request::from_parts(parts, Body::whole(body)), head, &mut record).await
        }
        (Ok(()), None) => {
            let request = Request::from_parts(parts, Body::whole(body));
            Box::pin(call::pass(proxy, request, Finding::Sound(Reason::NotReview), &mut record)).await
        }
        (Err(Unfinished::Overflow(limit, chunk)), _) => {
            // A copy, so that the share of the budget goes as soon as the bytes have been sent.
            record.request = Bytes::copy_from_slice(body.get(..KEPT_START).unwrap_or(&body));
            record.is_hook = parts.method == Method::POST;
            let request = Request::from_parts(parts, Body::streamed([body, chunk], incoming, None));
            Box::pin(call::pass(proxy, request, Finding::Unjudged(limit.fault("request")), &mut record)).await
        }
        (Err(Unfinished::Broken), _) => {
            return reply::error(&Fault::plain(Reason::Cancelled, "the request did not arrive whole"));
        }
    };
    decide(called, head.as_ref(), &mut record)
}

fn decide(called: Called, head: Option<&Head>, record: &mut Record<'_>) -> Response<Body> {
    let Called { finding, response, answer } = called;
    record.is_hook &= response.as_ref().is_none_or(|response| response.status() != StatusCode::NOT_FOUND);
    let action = record.choice.policy.action(&finding);
    let response = match (action, &finding, finding.fault(), head) {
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
    sleep(SLOW).await;
    let _ = timeout(2 * LONGEST_TIMEOUT, proxy.lifecycle.until(|state| state.crowded)).await;
}
