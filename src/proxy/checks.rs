//! Runs the rules and the verdict for one request, each in the [`lane`] that suits its size.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::Uri;
use hyper::header::{CONTENT_ENCODING, RETRY_AFTER};
use hyper::http::response::Parts;
use tokio::time::Instant;

use super::record::Record;
use super::{Proxy, lane};
use crate::policy::{Choice, Finding, Policy};
use crate::verdict::envelope::{self, Answer};
use crate::verdict::review::{Head, Reach, Review};
use crate::verdict::{Reason, Schemas, json};

/// A check that is still queued at the deadline gets this much longer; then its answer is forwarded.
const GRACE: Duration = Duration::from_millis(200);

pub(super) async fn choose(proxy: &Arc<Proxy>, uri: &Uri, request: &Bytes) -> Choice {
    let by_path = proxy.settings.judging.policies.choose_by_path(uri.path());
    if let (Some(choice), None) = (by_path, &proxy.cluster) {
        return choice;
    }
    let (shared, uri, text) = (proxy.clone(), uri.clone(), request.clone());
    let read = move || {
        let (policies, text) = (&shared.settings.judging.policies, json::lossy(&text));
        let review = Review::read(&text, policies.rules.reach()).ok()?;
        if let Some(cluster) = &shared.cluster {
            cluster.notice(&review.gvk());
        }
        Some(policies.choose(uri.path(), &review))
    };
    let chosen = proxy.lane.run(lane::is_heavy_text(request), None, read).await.ok().flatten();
    // A review that is too deep for the rules must not slip past a stricter one.
    chosen.or(by_path).unwrap_or(Choice { policy: Policy::Fail, rule: None })
}

pub(super) async fn judge(
    proxy: &Arc<Proxy>,
    head: &Head,
    record: &Record<'_>,
    parts: &Parts,
    answer: &Bytes,
    deadline: Instant,
) -> Finding {
    let (status, retry_after) = (parts.status.as_u16(), parts.headers.contains_key(RETRY_AFTER));
    let compressed = parts.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity");
    let (head, body, deadline) = (head.clone(), answer.clone(), Some(deadline + GRACE));
    let read = move || envelope::read(&head, Answer { status, retry_after, compressed, body: &body });
    let (shared, request, choice) = (proxy.clone(), record.request.clone(), record.choice);
    let examine = move |envelope| {
        let schemas = shared.cluster.as_ref().map(|cluster| cluster as &dyn Schemas);
        shared.settings.judging.policies.examine(choice, &request, envelope, schemas)
    };
    let examined = async {
        // In one turn, so that no large patch waits in the lane outside the budget.
        if lane::is_heavy_text(answer) {
            return proxy.lane.run(true, deadline, move || examine(read())).await;
        }
        let envelope = proxy.lane.run(false, deadline, read).await?;
        let (has_patch, heavy) =
            (!envelope.patch().is_empty(), lane::is_heavy_patch(envelope.patch(), &record.request));
        let finding = proxy.lane.run(heavy, deadline, move || examine(envelope)).await;
        if has_patch {
            let_others_run().await;
        }
        finding
    };
    match examined.await.unwrap_or_else(Finding::Unjudged) {
        Finding::FailedCall(_) if !is_review(&record.request) => Finding::Sound(Reason::NotReview),
        finding => finding,
    }
}

/// Goes to the back of the run queue, so that the patches that are waiting are judged in a row, with the caches warm,
/// and their replies leave together. tokio's `yield_now` would also cost a lone request a system call.
async fn let_others_run() {
    let mut queued = false;
    let requeue = |context: &mut Context<'_>| {
        if std::mem::replace(&mut queued, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    };
    std::future::poll_fn(requeue).await;
}

/// Only a review's first bytes are read on its way in. Nothing is allowed for a body that merely starts like one.
pub(super) fn is_review(request: &[u8]) -> bool {
    Review::read(&json::lossy(request), Reach::Attributes).is_ok()
}
