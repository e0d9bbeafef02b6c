//! The layer that waits for the webhook's whole answer, and gives up in time to tell the caller.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::budget::{Budget, Held, Unfinished, past_limit};
use super::call::{Answer, Body, Call, Next, NoAnswer, Outbound, TimedCall};
use crate::policy::deadline::{Deadline, FLOOR};
use crate::sidecar::client::CallError;
use crate::sidecar::client::socket::TLS_RECORD;

/// After a spell with no CPU, a timer can fire before the sockets have been polled. What is in one reaches this layer
/// in three turns of the runtime: that of the poll, that of the connection's task, and ours.
const TURNS_TO_READ: usize = 3;

pub(super) struct Timing {
    pub deadline: Deadline,
    pub budget: Arc<Budget>,
}

pub(super) async fn call<S: Next<Outbound, hyper::Response<Body>, CallError>>(
    timing: Arc<Timing>,
    inner: S,
    (Call { request, arrived, timeout, hung_up }, choice): TimedCall,
) -> Result<Answer, NoAnswer> {
    let called = Instant::now();
    let limit = match choice {
        Some(choice) => {
            let wait = choice.wait(timing.deadline, timeout);
            // Time spent receiving counts against the apiserver's timeout, but not against the webhook's least wait.
            Some((wait, (arrived + wait).max(called + wait.min(FLOOR))))
        }
        // An error from us could count as an allow, so only the operator's cap applies to what we do not judge.
        None => timing.deadline.cap.map(|cap| (cap, called + cap)),
    };
    let head = tokio::select! {
        biased;
        head = inner.oneshot(Outbound { request, expires: limit.map(|(_, at)| at) }) => head,
        error = give_up(limit, FLOOR, &hung_up) => Err(error),
    };
    let mut response = head.map_err(|error| NoAnswer { error, partial: Bytes::new() })?;

    let mut held = Held::new(timing.budget.clone());
    let filled = loop {
        let before = held.as_ref().len();
        let error = tokio::select! {
            biased;
            filled = held.fill(response.body_mut()) => break filled,
            error = give_up(limit, Duration::ZERO, &hung_up) => error,
        };
        // A long answer takes many turns to read. One that only trickles has not arrived.
        if held.as_ref().len() - before < TLS_RECORD {
            break Err(Unfinished::Broken(error));
        }
    };
    match filled {
        Ok(()) => Ok(Answer { response: response.map(|_| Body::whole(held.freeze())), streamed: None }),
        Err(Unfinished::PastLimit(limit)) => Ok(Answer { response, streamed: Some(past_limit(limit, "answer")) }),
        Err(Unfinished::Broken(error)) => Err(NoAnswer { error, partial: held.freeze() }),
    }
}

/// `limit` is how long the webhook has, and when that ends. If the timer fires late, we have had no CPU, and may not
/// even have sent the request. The webhook then gets that time back, up to `max_extra`.
async fn give_up(limit: Option<(Duration, Instant)>, max_extra: Duration, hung_up: &CancellationToken) -> CallError {
    let expire = async {
        let Some((wait, at)) = limit else { return std::future::pending().await };
        sleep_until(at).await;
        sleep(at.elapsed().min(max_extra)).await;
        for _ in 0..TURNS_TO_READ {
            sleep(Duration::from_millis(1)).await;
        }
        CallError::timed_out(wait)
    };
    hung_up.run_until_cancelled(expire).await.unwrap_or_else(CallError::cancelled)
}
