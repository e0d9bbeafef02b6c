//! The layer that applies the rules to a request.
//!
//! That takes one scan of the request at most, and is done here and now. If it waited behind other requests' checks,
//! a requester could use up the webhook's time.

use std::convert::Infallible;
use std::sync::Arc;

use hyper::Method;
use tokio::time::Instant;
use tower::ServiceExt;

use super::call::{BufferedCall, ClassifiedCall, Next, Reply};
use super::worker::catch_panic;
use crate::policy::{Assessment, Judge};
use crate::verdict::Reason;

pub(super) async fn call<S: Next<ClassifiedCall, Box<Reply>, Infallible>>(
    judge: Arc<Judge>,
    inner: S,
    (call, body): BufferedCall,
) -> Result<Box<Reply>, Infallible> {
    let started = Instant::now();
    let (path, is_post) = (call.request.uri().path(), call.request.method() == Method::POST);
    let review = match body.and_then(|body| catch_panic(|| is_post.then(|| judge.classify(path, body)).flatten())) {
        Ok(Some(review)) => Ok(review),
        Ok(None) => Err(Box::new(Assessment::Sound(Reason::NotReview))),
        Err(fault) => Err(Box::new(Assessment::Unjudged(*fault))),
    };
    let choice = review.as_ref().ok().map(|review| review.choice.clone());
    let classifying = started.elapsed();
    let mut reply = inner.oneshot((call, review)).await?;
    (reply.choice, reply.classifying) = (choice, classifying);
    Ok(reply)
}
