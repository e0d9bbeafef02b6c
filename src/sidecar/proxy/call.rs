//! The values that pass down the stack, and those that come back up.

use std::ops::Range;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use hyper::{Request, Response};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tower::Service;

use super::body::Body;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::policy::{Action, Assessment, Choice, Classified, duration, reply};
use crate::sidecar::client::CallError;
use crate::verdict::Fault;

pub(super) type Pending<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The rest of the stack, as a layer sees it. No layer holds a call back, so each is always ready.
pub(super) trait Next<In, Out, E>:
    Service<In, Response = Out, Error = E, Future: Send + 'static> + Clone + Send + 'static
{
}
impl<In, Out, E, S> Next<In, Out, E> for S where
    S: Service<In, Response = Out, Error = E, Future: Send + 'static> + Clone + Send + 'static
{
}

/// A caller's request. It is boxed, since every layer's future holds it.
pub(super) struct Call {
    pub request: Box<Request<Body>>,
    pub arrived: Instant,
    /// The apiserver's.
    pub timeout: Duration,
    /// Cancelled if the caller leaves. The call then ends early, and its reply still comes up to be counted.
    pub hung_up: CancellationToken,
}

/// From `buffer` to `classify`: with the request's body, or the limit for which that is streamed.
pub(super) type BufferedCall = (Call, Result<Bytes, Box<Fault>>);

/// From `classify` to `fail_open`: with the review, or what to report of a request that is not ours to judge.
pub(super) type ClassifiedCall = (Call, Result<Classified<Bytes>, Box<Assessment>>);

/// From `fail_open` to `deadline`: with what the rules say, if it is ours to judge.
pub(super) type TimedCall = (Call, Option<Choice>);

/// From `deadline` to `send`.
pub(super) struct Outbound {
    pub request: Box<Request<Body>>,
    /// When the deadline falls.
    pub expires: Option<Instant>,
}

/// The webhook's answer.
pub(super) struct Answer {
    pub response: Response<Body>,
    /// The limit that its body is past, if that is not held whole.
    pub streamed: Option<Box<Fault>>,
}

pub(super) struct NoAnswer {
    pub error: CallError,
    /// As much of the answer's body as had arrived.
    pub partial: Bytes,
}

/// An extension of the webhook's response, which may be its refusal of a caller that has no client certificate.
#[derive(Clone, Copy)]
pub(super) struct Unauthenticated;

/// What the caller gets, and why. Each layer adds what it alone knows.
pub(super) struct Reply {
    pub response: Response<Body>,
    pub action: Action,
    pub assessment: Assessment,
    /// The webhook answered 404.
    pub has_unknown_path: bool,
    /// The time that the rules took.
    pub classifying: Duration,
    /// From calling the webhook to having its answer or giving up.
    pub waited: Option<Range<Instant>>,
    pub choice: Option<Choice>,
    /// The request's body, or its start if it was streamed.
    pub request: Bytes,
}

impl Call {
    pub fn new(request: Request<Body>, hung_up: CancellationToken) -> Self {
        let query = request.uri().query().unwrap_or_default();
        let timeout = query.split('&').find_map(|pair| duration::parse(pair.strip_prefix("timeout=")?).ok());
        let timeout = timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(LONGEST_TIMEOUT);
        Self { request: request.into(), arrived: Instant::now(), timeout, hung_up }
    }
}

impl Reply {
    /// With no `response`, the caller gets the assessment as an error.
    pub fn new(action: Action, assessment: Assessment, response: Option<Response<Body>>) -> Box<Self> {
        let response = response.unwrap_or_else(|| {
            let cancelled = CallError::cancelled();
            reply::error(assessment.fault().unwrap_or(&cancelled.fault)).map(Body::whole)
        });
        let (has_unknown_path, classifying, waited, choice, request) = Default::default();
        Box::new(Self { response, action, assessment, has_unknown_path, classifying, waited, choice, request })
    }
}
