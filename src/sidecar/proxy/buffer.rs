//! The layer that holds a request whole, or streams it if it is past a limit.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::timeout;
use tower::ServiceExt;

use super::budget::{Budget, Held, Unfinished, past_limit};
use super::call::{Body, BufferedCall, Call, Next, Reply};
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::policy::{Action, Assessment};
use crate::verdict::Reason;

/// How much of a streamed request is kept, to name it in the log.
const KEPT_START: usize = 2048;

pub(super) async fn call<S: Next<BufferedCall, Box<Reply>, Infallible>>(
    budget: Arc<Budget>,
    inner: S,
    mut call: Call,
) -> Result<Box<Reply>, Infallible> {
    let (mut held, body) = (Held::new(budget), call.request.body_mut());
    let (kept, whole) = match timeout(LONGEST_TIMEOUT, held.fill(body)).await {
        Ok(Ok(())) => {
            let whole = held.freeze();
            *body = Body::whole(whole.clone());
            (whole.clone(), Ok(whole))
        }
        // A copy, so that the memory is freed as soon as the bytes have been sent.
        Ok(Err(Unfinished::PastLimit(limit))) => (
            Bytes::copy_from_slice(body.start().get(..KEPT_START).unwrap_or(body.start())),
            Err(past_limit(limit, "request")),
        ),
        Ok(Err(Unfinished::Broken(_))) | Err(_) => {
            return Ok(Reply::new(Action::Abandon, Assessment::Sound(Reason::Cancelled), None));
        }
    };
    let mut reply = inner.oneshot((call, whole)).await?;
    reply.request = kept;
    Ok(reply)
}
