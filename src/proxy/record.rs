//! The record of one request. It is written when it is dropped, so a caller that hangs up is counted too.

use std::time::Duration;

use bytes::Bytes;
use hyper::Uri;
use tokio::time::Instant;

use super::Proxy;
use super::lifecycle::Counted;
use crate::config::values;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::policy::{Action, Choice, Finding};
use crate::telemetry::Incident;
use crate::verdict::review::{Reach, Review};
use crate::verdict::{Fault, Reason, json, printable};

/// How far into a review to look for the end of its attributes.
const ATTRIBUTES_END: usize = 16 * 1024;

pub(super) struct Record<'a> {
    proxy: &'a Proxy,
    uri: Uri,
    /// The apiserver's.
    pub timeout: Duration,
    pub started: Instant,
    /// The request's body, or as much of it as was held.
    pub request: Bytes,
    /// Whether the path deserves a label of its own.
    pub is_hook: bool,
    pub choice: Choice,
    /// When the request had all arrived; when the webhook was called; when that call ended.
    pub received: Option<Instant>,
    pub called: Option<Instant>,
    pub answered: Option<Instant>,
    pub ending: Option<(Action, Finding)>,
    _in_flight: Counted,
}

impl<'a> Record<'a> {
    pub fn start(proxy: &'a Proxy, uri: &Uri, started: Instant) -> Self {
        let timeout = uri.query().and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("timeout=")));
        let timeout = timeout.and_then(|text| values::duration(text).ok()).filter(|timeout| !timeout.is_zero());
        Self {
            proxy,
            uri: uri.clone(),
            timeout: timeout.unwrap_or(LONGEST_TIMEOUT),
            started,
            request: Bytes::new(),
            is_hook: false,
            choice: proxy.settings.judging.policies.fallback(),
            received: None,
            called: None,
            answered: None,
            ending: None,
            _in_flight: Counted::new(&proxy.metrics.in_flight),
        }
    }

    /// The apiserver rounds its timeout up, so a hang-up in the last second is that timeout.
    fn abandoned(&self) -> Finding {
        if self.called.is_some() && self.started.elapsed() + Duration::from_secs(1) >= self.timeout {
            Finding::NoAnswer(Fault::plain(Reason::Timeout, "the caller timed out waiting for the webhook"))
        } else {
            Finding::Sound(Reason::Cancelled)
        }
    }

    fn incident(&self, outcome: &str, fault: &Fault) -> Incident {
        let mut incident = Incident {
            path: printable(self.uri.path(), 200),
            outcome: outcome.to_owned(),
            reason: fault.reason.label().to_owned(),
            policy: self.choice.policy.name().to_owned(),
            rule: self.choice.rule,
            message: fault.to_string(),
            ..Incident::default()
        };
        // In the apiserver's reviews all of this comes before the object, which may be huge or cut off.
        let start = self.request.get(..ATTRIBUTES_END).unwrap_or(&self.request);
        let attributes = memchr::memmem::find(start, br#","userInfo":"#).and_then(|end| start.get(..end));
        let text = attributes.map_or_else(|| json::lossy(&self.request), |start| json::lossy(start) + "}}");
        if let Ok(review) = Review::read(&text, Reach::Attributes) {
            [incident.uid, incident.operation, incident.namespace, incident.name] =
                ["uid", "operation", "namespace", "name"].map(|field| printable(&review.field(field).text(), 253));
            incident.resource = printable(&review.resource(), 253);
        }
        incident
    }
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        let (outcome, finding) = match self.ending.take() {
            Some((action, finding)) => (action.outcome(), finding),
            None => ("abandoned", self.abandoned()),
        };
        let metrics = &self.proxy.metrics;
        metrics.count(self.uri.path(), self.is_hook, outcome, finding.reason());
        if let (Some(received), Some(called)) = (self.received, self.called) {
            let now = Instant::now();
            let webhook = self.answered.unwrap_or(now) - called;
            metrics.webhook_seconds.observe(webhook.as_secs_f64());
            metrics.own_seconds.observe((now - received).saturating_sub(webhook).as_secs_f64());
        }
        if let Some(fault) = finding.fault() {
            self.proxy.faults.report(fault.reason, self.incident(outcome, fault));
        }
    }
}
