//! The path of a request, from the caller down to the webhook.

use std::convert::Infallible;
use std::sync::Arc;

use hyper::Response;
use tower::layer::layer_fn;
use tower::{Layer, ServiceBuilder, service_fn};

use super::body::Body;
use super::budget::Budget;
use super::call::{Call, Next, Outbound};
use super::deadline::Timing;
use super::fail_open::Judging;
use super::observe::Observer;
use super::worker::Worker;
use super::{buffer, classify, deadline, fail_open, observe};
use crate::client::CallError;
use crate::config::Settings;
use crate::policy::Judge;
use crate::telemetry::Telemetry;
use crate::telemetry::captures::Captures;

/// What each layer needs, for all connections alike.
pub(super) struct Stack {
    observer: Arc<Observer>,
    pub budget: Arc<Budget>,
    judge: Arc<Judge>,
    judging: Arc<Judging>,
    timing: Arc<Timing>,
}

impl Stack {
    pub fn new(settings: &Settings, judge: Arc<Judge>, Telemetry { metrics, faults, .. }: &Telemetry) -> Self {
        let budget = Budget::new(
            settings.max_body,
            settings.max_buffered,
            settings.max_connections,
            metrics.buffered_bytes.clone(),
        );
        let captures = settings.capture_folder.clone().map(Captures::start);
        Self {
            observer: Observer { metrics: metrics.clone(), faults: faults.clone(), fallback: judge.fallback() }.into(),
            judging: Judging { judge: judge.clone(), worker: Worker::new(), captures }.into(),
            timing: Timing { deadline: settings.deadline, budget: budget.clone() }.into(),
            budget,
            judge,
        }
    }

    /// `send` calls the webhook, on the connection that is paired with the caller's.
    pub fn over<S: Next<Outbound, Response<Body>, CallError>>(
        &self,
        send: S,
    ) -> impl Next<Call, Response<Body>, Infallible> + use<S> {
        ServiceBuilder::new()
            // Counts and logs each request, even one whose caller hangs up.
            .layer(layer(&self.observer, observe::call))
            // Holds the request whole, or streams it if it is past a limit.
            .layer(layer(&self.budget, buffer::call))
            // Applies the rules, which say how to treat it.
            .layer(layer(&self.judge, classify::call))
            // Judges the answer or the error, and replaces it if the policy says so.
            .layer(layer(&self.judging, fail_open::call))
            // Waits for the whole answer, and gives up in time to tell the caller.
            .layer(layer(&self.timing, deadline::call))
            .service(send)
    }
}

/// A layer from an async function of its own state, the rest of the stack, and a request.
fn layer<State, S, In, Out, E, F, C>(
    state: &Arc<State>,
    call: C,
) -> impl Layer<S, Service: Next<In, Out, E>> + use<State, S, In, Out, E, F, C>
where
    State: Send + Sync + 'static,
    S: Clone + Send + 'static,
    F: Future<Output = Result<Out, E>> + Send + 'static,
    C: Fn(Arc<State>, S, In) -> F + Copy + Send + 'static,
{
    let state = state.clone();
    layer_fn(move |inner: S| {
        let state = state.clone();
        service_fn(move |request| call(state.clone(), inner.clone(), request))
    })
}
