//! The path of a request, from the caller down to the webhook.

use std::convert::Infallible;
use std::sync::Arc;

use hyper::Response;
use tower::ServiceBuilder;

use super::body::Body;
use super::budget::Budget;
use super::buffer::Buffer;
use super::call::Next;
use super::deadline::WithDeadline;
use super::drain::{CloseWhileDraining, Drain};
use super::fail_open::FailOpen;
use super::observe::Observe;
use super::pool::Pool;
use super::retry::IfStale;
use crate::config::Settings;
use crate::policy::Judge;
use crate::telemetry::Telemetry;
use crate::telemetry::captures::Captures;

pub(super) fn build(
    settings: &Settings,
    judge: Arc<Judge>,
    pool: Pool,
    drain: Arc<Drain>,
    Telemetry { metrics, faults, .. }: &Telemetry,
) -> impl Next<Response<Body>, Infallible> + Sync + use<> {
    let budget = Budget::new(settings.max_body, settings.max_buffered, metrics.buffered_bytes.clone());
    let captures = settings.capture_folder.clone().map(Captures::start).map(Arc::new);
    ServiceBuilder::new()
        // Counts and logs each request, even one whose caller hangs up.
        .layer_fn(|inner| Observe::new(inner, metrics.clone(), faults.clone(), judge.clone()))
        // At shutdown, asks the caller to dial another replica next time.
        .layer_fn(|inner| CloseWhileDraining::new(inner, drain.clone()))
        // Holds the request whole, or streams it if it is past a limit.
        .layer_fn(|inner| Buffer::new(inner, budget.clone()))
        // Judges the answer or the error, and replaces it if the policy says so.
        .layer_fn(|inner| FailOpen::new(inner, judge.clone(), budget.clone(), captures.clone()))
        // Gives up on the webhook in time to tell the caller.
        .layer_fn(|inner| WithDeadline::new(inner, settings.deadline))
        // Sends the request once more if a pooled connection closed under it.
        .retry(IfStale::new(metrics.stale_retries.clone()))
        // Calls the webhook.
        .service(pool)
}
