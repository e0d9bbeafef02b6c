//! What passes down the stack, and what comes back up.

use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use hyper::{Request, Response};
use tokio::sync::SetOnce;
use tokio::time::Instant;
use tower::Service;
use tracing::Span;

use super::body::Body;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::policy::{Action, Choice, Finding, duration};
use crate::telemetry::shorten_tokens;
use crate::tls::Name;
use crate::verdict::review::Head;
use crate::verdict::{Fault, printable};

pub(super) type Pending<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The rest of the stack, as a layer sees it. No layer holds a call back, so each is always ready.
pub(super) trait Next<T, E>:
    Service<Call, Response = T, Error = E, Future: Send> + Clone + Send + 'static
{
}
impl<T, E, S: Service<Call, Response = T, Error = E, Future: Send> + Clone + Send + 'static> Next<T, E> for S {}

pub(super) struct Call {
    pub request: Request<Body>,
    pub exchange: Arc<Exchange>,
    /// The limit that the request is past, if it is not held whole.
    pub streamed: Option<Box<Fault>>,
    pub needs_new_connection: bool,
    /// It came over h2, where it could not be spliced.
    pub is_past_connection_limit: bool,
}

/// What is known of one request. It outlives the call, which the caller or the deadline may cut short.
pub(super) struct Exchange {
    pub path: String,
    pub server_name: Name,
    pub arrived: Instant,
    /// The apiserver's.
    pub timeout: Duration,
    /// The request's body, or its start if it is streamed.
    pub request: OnceLock<Bytes>,
    span: OnceLock<Span>,
    /// What the rules say, or `None` if the request is not ours to judge. The call does not wait for it.
    pub choice: SetOnce<Option<Choice>>,
    pub called: OnceLock<Instant>,
    pub answered: OnceLock<Instant>,
    /// We kept the webhook from having its whole time, so a timeout is not its fault.
    pub delayed_by_us: AtomicBool,
}

/// What the caller gets, and why.
pub(super) struct Reply {
    pub response: Response<Body>,
    pub action: Action,
    pub finding: Finding,
    /// The webhook answered 404.
    pub has_unknown_path: bool,
}

impl Exchange {
    /// Made when it is first needed, since most reviews log nothing.
    pub fn span(&self) -> &Span {
        self.span.get_or_init(|| {
            let head = self.request.get().and_then(|request| Head::from_first_bytes(request));
            let uid = head.map(|head| printable(&head.uid, 253));
            tracing::error_span!("review", uid, path = printable(&shorten_tokens(&self.path), 200))
        })
    }
}

impl Call {
    pub fn new(request: Request<Body>, server_name: Name) -> Self {
        let query = request.uri().query().unwrap_or_default();
        let timeout = query.split('&').find_map(|pair| duration::parse(pair.strip_prefix("timeout=")?).ok());
        let exchange = Exchange {
            path: request.uri().path().to_owned(),
            server_name,
            arrived: Instant::now(),
            timeout: timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(LONGEST_TIMEOUT),
            request: OnceLock::new(),
            span: OnceLock::new(),
            choice: SetOnce::new(),
            called: OnceLock::new(),
            answered: OnceLock::new(),
            delayed_by_us: AtomicBool::new(false),
        };
        Self {
            request,
            exchange: Arc::new(exchange),
            streamed: None,
            needs_new_connection: false,
            is_past_connection_limit: false,
        }
    }
}
