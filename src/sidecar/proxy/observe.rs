//! The layer that counts and logs each request.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::HOST;
use hyper::{Method, Response};
use tower::ServiceExt;

use super::call::{Body, Call, Next, Reply};
use crate::policy::{Action, Assessment, Choice};
use crate::sidecar::telemetry::{About, Events, Faults, Incident, Metrics, review_span};
use crate::verdict::{Fault, Reason};

pub(super) struct Observer {
    pub metrics: Arc<Metrics>,
    pub faults: Arc<Faults>,
    pub events: Option<Arc<Events>>,
    /// What to log as the policy of a request that no rule was applied to.
    pub fallback: Choice,
}

pub(super) async fn call<S: Next<Call, Box<Reply>, Infallible>>(
    observer: Arc<Observer>,
    inner: S,
    call: Call,
) -> Result<Response<Body>, Infallible> {
    let _in_flight = observer.metrics.count_request();
    let (path, is_post) = (call.request.uri().path().to_owned(), call.request.method() == Method::POST);
    let (arrived, timeout, hung_up) = (call.arrived, call.timeout, call.hung_up.clone());
    let host = observer.events.as_ref().and_then(|_| call.request.headers().get(HOST).cloned());
    let mut reply = inner.oneshot(call).await?;
    if hung_up.is_cancelled() {
        // The apiserver rounds its timeout up, so a hang-up in the last second is that timeout.
        let is_timeout = reply.waited.is_some() && arrived.elapsed() + Duration::from_secs(1) >= timeout;
        let timed_out =
            Assessment::NoAnswer(Fault::plain(Reason::Timeout, "the caller timed out waiting for the webhook"));
        reply.assessment = if is_timeout { timed_out } else { Assessment::Sound(Reason::Cancelled) };
        reply.action = Action::Abandon;
    }
    observer.record((host.as_ref().and_then(|host| host.to_str().ok()).unwrap_or_default(), &path), is_post, &reply);
    Ok(reply.response)
}

impl Observer {
    fn record(&self, (host, path): (&str, &str), is_post: bool, reply: &Reply) {
        let (Self { metrics, faults, events, fallback }, Reply { action, assessment, choice, request, .. }) =
            (self, reply);
        let is_hook =
            is_post && !reply.has_unknown_path && (choice.is_some() || matches!(assessment, Assessment::Unjudged(_)));
        metrics.count(path, is_hook, action.outcome(), assessment.reason());
        if is_hook {
            faults.calls.record(assessment.reason());
        }
        if let Some(waited) = &reply.waited {
            metrics.webhook_seconds.observe((waited.end - waited.start).as_secs_f64());
            metrics.own_seconds.observe((reply.classifying + waited.end.elapsed()).as_secs_f64());
        }
        if let removed @ [_, ..] = assessment.removed() {
            metrics.count_removed(path, removed);
            review_span(path, request).in_scope(|| faults.report_removed(|| About::new(path, request), removed));
        }
        for fault in assessment.problems() {
            fault.hazard().into_iter().for_each(|hazard| metrics.count_hazard(path, hazard));
            let (about, choice_made) = (About::new(path, request), choice.as_ref().unwrap_or(fallback));
            // A hazard that is not dropped has the reason `ok` in the metrics, which would say nothing here.
            let reason = fault.hazard().filter(|_| assessment.fault().is_none()).unwrap_or(fault.reason.label());
            let incident = Incident::new(about, choice_made, *action, reason, fault);
            // Only a review that was held whole has a choice, and only that shows whether it is a dry run.
            if let (Some(events), Some(skip)) = (events, choice.as_ref().and_then(|it| it.skip(*action, assessment))) {
                events.record(&incident, skip, host);
            }
            review_span(path, request).in_scope(|| faults.report(reason, incident));
        }
        if matches!(assessment, Assessment::Sound(_)) && tracing::enabled!(tracing::Level::DEBUG) {
            let _span = review_span(path, request).entered();
            tracing::debug!(outcome = action.outcome(), reason = assessment.reason().label(), "answered");
        }
    }
}
