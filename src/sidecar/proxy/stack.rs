//! The path of a request, from the caller down to the webhook.

use std::convert::Infallible;
use std::sync::Arc;

use hyper::Response;
use tower::{ServiceBuilder, service_fn};

use super::budget::Budget;
use super::call::{Body, Call, Next, Outbound};
use super::deadline::{self, Timing};
use super::fail_open::{self, Examiner};
use super::observe::{self, Observer};
use super::worker::Worker;
use super::{buffer, classify};
use crate::policy::Judge;
use crate::sidecar::client::CallError;
use crate::sidecar::config::{ServiceName, Settings};
use crate::sidecar::telemetry::Telemetry;
use crate::sidecar::telemetry::captures::Captures;

/// What each layer needs, for all connections alike.
pub(super) struct Stack {
    observer: Arc<Observer>,
    pub budget: Arc<Budget>,
    judge: Arc<Judge>,
    examiner: Examiner,
    timing: Arc<Timing>,
}

impl Stack {
    pub fn new(settings: &Settings, judge: Arc<Judge>, telemetry: &Telemetry) -> Self {
        let Telemetry { metrics, faults, events, .. } = telemetry.clone();
        let Settings { max_body, max_buffered, max_connections, .. } = *settings;
        let budget = Budget::new(max_body, max_buffered, max_connections, metrics.buffered_bytes.clone());
        let captures = settings.capture_folder.clone().map(|folder| Captures::start(folder).into());
        let (worker, host) = (Worker::new(budget.clone()), settings.judging.service.as_ref().map(ServiceName::host));
        Self {
            observer: Observer { metrics, faults, events, fallback: judge.fallback() }.into(),
            examiner: Examiner { judge: judge.clone(), worker, budget: budget.clone(), captures, host },
            timing: Timing { deadline: settings.deadline, budget: budget.clone() }.into(),
            budget,
            judge,
        }
    }

    /// `send` calls the webhook, on the connection that is paired with the caller's. `server_name` is the one that the
    /// caller asked for.
    pub fn over<S: Next<Outbound, Response<Body>, CallError>>(
        &self,
        send: S,
        server_name: Option<String>,
    ) -> impl Next<Call, Response<Body>, Infallible> + use<S> {
        let examiner = Arc::new(Examiner { host: self.examiner.host.clone().or(server_name), ..self.examiner.clone() });
        ServiceBuilder::new()
            // Counts and logs each request, even one whose caller hangs up.
            .layer_fn(|inner| bind(observe::call, self.observer.clone(), inner))
            // Holds the request whole, or streams it if it is past a limit.
            .layer_fn(|inner| bind(buffer::call, self.budget.clone(), inner))
            // Applies the rules, which say how to treat it.
            .layer_fn(|inner| bind(classify::call, self.judge.clone(), inner))
            // Judges the answer or the error, and replaces it if the policy says so.
            .layer_fn(|inner| bind(fail_open::call, examiner.clone(), inner))
            // Waits for the whole answer, and gives up in time to tell the caller.
            .layer_fn(|inner| bind(deadline::call, self.timing.clone(), inner))
            .service(send)
    }
}

/// A service from a layer's async function, which takes its own state, the rest of the stack, and a request.
fn bind<State, S, In, Out, E, F, C>(call: C, state: Arc<State>, inner: S) -> impl Next<In, Out, E>
where
    State: Send + Sync + 'static,
    S: Clone + Send + 'static,
    F: Future<Output = Result<Out, E>> + Send + 'static,
    C: Fn(Arc<State>, S, In) -> F + Copy + Send + 'static,
{
    service_fn(move |request| call(state.clone(), inner.clone(), request))
}
