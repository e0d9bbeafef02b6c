//! The layer that judges what the webhook did, and turns errors into responses.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::{Response, StatusCode};
use tokio::time::Instant;
use tower::ServiceExt;

use super::budget::Budget;
use super::call::{Answer, Body, ClassifiedCall, Next, NoAnswer, Reply, TimedCall, Unauthenticated};
use super::headers;
use super::worker::{Worker, catch_panic};
use crate::policy::reply::{self, Patch};
use crate::policy::{Action, Assessment, Classified, Judge, Policy};
use crate::sidecar::client::Blame;
use crate::sidecar::telemetry::captures::Captures;
use crate::sidecar::telemetry::shorten_tokens;
use crate::verdict::envelope::Remarks;

#[derive(Clone)]
pub(super) struct Examiner {
    pub judge: Arc<Judge>,
    pub worker: Worker,
    pub budget: Arc<Budget>,
    pub captures: Option<Arc<Captures>>,
    /// The name of the webhook's Service, if it is known.
    pub host: Option<String>,
}

pub(super) async fn call<S: Next<TimedCall, Answer, NoAnswer>>(
    examiner: Arc<Examiner>,
    inner: S,
    (call, review): ClassifiedCall,
) -> Result<Box<Reply>, Infallible> {
    // The apiserver rounds its timeout up to a second, so a check that is still waiting then gives way to the answer.
    let checks_end = call.arrived + call.timeout.saturating_sub(Duration::from_secs(1)).max(call.timeout / 2);
    let called = Instant::now();
    let result = inner.oneshot((call, review.as_ref().ok().map(|review| review.choice.clone()))).await;
    let waited = called..Instant::now();

    let answer = result.as_ref().ok().map(|answer| &answer.response);
    let has_unknown_path = answer.is_some_and(|response| response.status() == StatusCode::NOT_FOUND);
    // With no answer, the connection to the webhook has ended, so the caller's must too.
    let closes = answer.is_none_or(headers::closes);
    let mut reply = match (review, result) {
        (Ok(review), Ok(Answer { response, streamed: None })) => {
            let assessment = examiner.examine(&review, &response, checks_end).await;
            examiner.apply_policy(&review, assessment, Some(response))
        }
        (Ok(review), Err(NoAnswer { error, partial })) if error.blame == Blame::Webhook => {
            let assessment = catch_panic(|| Judge::examine_failure(&review, *error.fault.clone(), &partial));
            examiner.apply_policy(&review, assessment.unwrap_or(Assessment::Unanswerable(*error.fault)), None)
        }
        (_, Err(NoAnswer { error, .. })) => Reply::new(Action::Error, Assessment::Unanswerable(*error.fault), None),
        (Ok(_), Ok(Answer { response, streamed: Some(limit) })) => {
            Reply::new(Action::Forward, Assessment::Unjudged(*limit), Some(response))
        }
        (Err(assessment), Ok(Answer { response, .. })) => Reply::new(Action::Forward, *assessment, Some(response)),
    };
    if closes {
        headers::close(&mut reply.response);
    }
    (reply.has_unknown_path, reply.waited) = (has_unknown_path, Some(waited));
    Ok(reply)
}

impl Examiner {
    async fn examine(&self, review: &Classified<Bytes>, response: &Response<Body>, end: Instant) -> Assessment {
        let answer = reply::answer(response, response.body().held().cloned().unwrap_or_default());
        let assessment = self.worker.run(end, || self.judge.examine(review, answer)).await;
        assessment.unwrap_or_else(|fault| Assessment::Unjudged(*fault))
    }

    fn apply_policy(
        &self,
        review: &Classified<Bytes>,
        assessment: Assessment,
        response: Option<Response<Body>>,
    ) -> Box<Reply> {
        let answer = response.as_ref().and_then(|response| response.body().held());
        if let (Some(captures), Some(answer), true) = (&self.captures, answer, assessment.reason().is_bad_patch()) {
            captures.offer(&review.request, answer);
        }
        let is_unauthenticated = response.as_ref().is_some_and(|it| it.extensions().get::<Unauthenticated>().is_some());
        let action = if is_unauthenticated { Policy::Fail } else { review.choice.policy }.action(&assessment);
        let response = match (action, assessment.fault()) {
            (Action::Allow | Action::Repair, Some(fault)) => {
                let remarks = catch_panic(|| Remarks::read(answer.map_or(&[], |body| body))).unwrap_or_default();
                let mark = catch_panic(|| Judge::mark(review, fault.reason)).unwrap_or_default();
                let patch = assessment.mended().map(Patch::Mended).or(mark.as_deref().map(Patch::Mark));
                let webhook = (self.host.as_deref().unwrap_or_default(), &*shorten_tokens(&review.path));
                let allow = reply::allow(&review.head, webhook, remarks, fault, patch);
                Some(allow.map(|text| Body::whole(self.budget.hold(text.into()))))
            }
            _ => response.filter(|_| action == Action::Forward),
        };
        Reply::new(action, assessment, response)
    }
}
