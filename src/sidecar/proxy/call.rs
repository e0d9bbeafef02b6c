//! The values that pass down the stack, and those that come back up.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::body::{Frame, SizeHint};
use hyper::{Request, Response};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tower::Service;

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

// A request's or an answer's body: what has been read of it, and then whatever is still to come.

#[derive(Default)]
pub(super) struct Body {
    read: [Bytes; 2],
    rest: Option<BoxBody<Bytes, CallError>>,
    /// Closes when the last chunk has been written. hyper would queue sixteen for a peer that is slow to read.
    written: Option<oneshot::Receiver<()>>,
}

/// A chunk that tells when it is dropped.
struct TrackedChunk {
    bytes: Bytes,
    _written: oneshot::Sender<()>,
}

impl Body {
    pub fn whole(bytes: impl Into<Bytes>) -> Self {
        Self { read: [bytes.into(), Bytes::new()], ..Self::default() }
    }

    pub fn arriving(body: impl hyper::body::Body<Data = Bytes, Error = CallError> + Send + Sync + 'static) -> Self {
        Self { rest: (!body.is_end_stream()).then(|| body.boxed()), ..Self::default() }
    }

    /// All of it, if it is held whole.
    pub fn held(&self) -> Option<&Bytes> {
        let [start, next] = &self.read;
        (self.rest.is_none() && next.is_empty()).then_some(start)
    }

    /// The first bytes that have been read of it.
    pub fn start(&self) -> &[u8] {
        self.read.iter().find(|chunk| !chunk.is_empty()).map_or(&[], |chunk| chunk)
    }

    /// The next piece of what is still to come.
    pub async fn next_chunk(&mut self) -> Option<Result<Bytes, CallError>> {
        let frame = std::future::poll_fn(|context| self.poll_rest(context)).await?;
        Some(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// Puts back what `next_chunk` gave.
    pub fn unread(&mut self, read: [Bytes; 2]) {
        self.read = read;
    }

    fn poll_rest(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, CallError>>> {
        use hyper::body::Body as _;
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(rest).poll_frame(context));
        self.rest.take_if(|rest| frame.is_none() || rest.is_end_stream());
        Poll::Ready(frame)
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = CallError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, CallError>>> {
        if let Some(chunk) = self.read.iter_mut().find(|chunk| !chunk.is_empty()) {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(chunk)))));
        }
        if let Some(written) = &mut self.written {
            let _ = ready!(Pin::new(written).poll(context));
            self.written = None;
        }
        let frame = ready!(self.poll_rest(context));
        let watch = |bytes| {
            let (_written, written) = oneshot::channel();
            self.written = Some(written);
            Bytes::from_owner(TrackedChunk { bytes, _written })
        };
        Poll::Ready(frame.map(|frame| frame.map(|frame| frame.map_data(watch))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_none() && self.read.iter().all(Bytes::is_empty)
    }

    fn size_hint(&self) -> SizeHint {
        let read: u64 = self.read.iter().map(|chunk| chunk.len() as u64).sum();
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| SizeHint::with_exact(read + rest))
    }
}

impl AsRef<[u8]> for TrackedChunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
