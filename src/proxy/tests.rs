//! Each layer alone, over a stand-in for the rest of the stack, on a paused clock.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::channel::{Channel, Sender};
use hyper::{Request, Response};
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{Instant, sleep, timeout};
use tower::retry::Retry;
use tower::{ServiceExt, service_fn};

use super::body::Body;
use super::budget::Budget;
use super::buffer::Buffer;
use super::call::{Call, Reply};
use super::deadline::{Answering, WithDeadline};
use super::drain::{CloseWhileDraining, Drain};
use super::fail_open::FailOpen;
use super::observe::Observe;
use super::retry::IfStale;
use crate::client::{Blame, CallError};
use crate::config::Judging;
use crate::policy::deadline::Deadline;
use crate::policy::{Action, Finding, Judge};
use crate::telemetry::Telemetry;
use crate::verdict::Reason;

const REVIEW: &str = r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"u"}}"#;

fn call(body: Body) -> Call {
    Call::new(Request::post("/?timeout=10s").body(body).unwrap(), None)
}

fn arriving() -> (Sender<Bytes, CallError>, Body) {
    let (sender, body) = Channel::new(8);
    (sender, Body::arriving(body))
}

fn ignoring() -> Arc<Judge> {
    Judging::parse(&|name| (name == "FAILOPEN_POLICY").then(|| "Ignore".to_owned())).unwrap().judge.into()
}

fn budget(bytes: usize) -> Arc<Budget> {
    Budget::new(bytes, bytes, Gauge::default())
}

/// Answers with the request's body after some seconds, and with the limit that it is past.
async fn echo(call: Call, seconds: u64) -> Result<Reply, Infallible> {
    sleep(Duration::from_secs(seconds)).await;
    let finding = call.streamed.map_or(Finding::Sound(Reason::Ok), |limit| Finding::Unjudged(*limit));
    let response = Response::new(call.request.into_body());
    Ok(Reply { response, action: Action::Forward, finding, has_unknown_path: false })
}

#[tokio::test(start_paused = true)]
async fn observe_tells_a_caller_that_left_from_one_that_timed_out() {
    let Telemetry { metrics, faults, .. } = Telemetry::new();
    let layer = Observe::new(service_fn(|call| echo(call, 60)), metrics.clone(), faults, ignoring());
    for (seconds, reason) in [(3, "cancelled"), (10, "timeout")] {
        let call = call(Body::whole(REVIEW));
        call.exchange.called.set(Instant::now()).unwrap();
        assert!(timeout(Duration::from_secs(seconds), layer.clone().oneshot(call)).await.is_err());
        assert!(metrics.render().contains(&format!(r#"outcome="abandoned",reason="{reason}"}} 1"#)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_a_call_and_asks_its_caller_to_leave() {
    let (drain, start) = (Arc::new(Drain::default()), Instant::now());
    let layer = CloseWhileDraining::new(service_fn(|call| echo(call, 7)), drain.clone());
    let replying = layer.oneshot(call(Body::default()));
    let (reply, (), ()) = tokio::join!(replying, async { drain.start() }, drain.quiet_for(Duration::from_secs(2)));
    assert_eq!(reply.unwrap().response.headers()["connection"], "close");
    assert_eq!(start.elapsed().as_secs(), 9);
}

#[tokio::test(start_paused = true)]
async fn buffer_streams_a_stalled_sender_that_holds_most_of_the_budget() {
    let (layer, (mut sender, body)) = (Buffer::new(service_fn(|call| echo(call, 0)), budget(10)), arriving());
    sender.send_data("12345678".into()).await.unwrap();
    let Reply { response, finding, .. } = layer.oneshot(call(body)).await.unwrap();
    assert_eq!(finding.reason(), Reason::BufferFull);
    sender.send_data("9".into()).await.unwrap();
    drop(sender);
    let copied = response.map_frame(|frame| frame.map_data(|chunk| Bytes::copy_from_slice(&chunk)));
    assert_eq!(copied.collect().await.unwrap().to_bytes(), "123456789");
}

#[tokio::test(start_paused = true)]
async fn fail_open_allows_only_what_is_the_webhooks_fault() {
    for blame in [Blame::Webhook, Blame::StaleConnection, Blame::Tls, Blame::Shortage, Blame::Us] {
        let fails = service_fn(move |_| async move { Err::<Answering, _>(CallError::new(blame, Reason::Hangup, "")) });
        let reply =
            FailOpen::new(fails, ignoring(), budget(999), None).oneshot(call(Body::whole(REVIEW))).await.unwrap();
        assert_eq!(reply.action, if blame == Blame::Webhook { Action::Allow } else { Action::Error });
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_leaves_the_webhook_its_floor_and_does_not_blame_it_for_our_delay() {
    let layer = WithDeadline::new(service_fn(|_| std::future::pending()), Deadline::default());
    for (receiving, is_delayed, blame, millis) in
        [(0, false, Blame::Webhook, 8750), (8, false, Blame::Webhook, 9500), (0, true, Blame::Us, 8750)]
    {
        let (call, start) = (call(Body::default()), Instant::now());
        call.exchange.choice.set(Some(ignoring().fallback())).unwrap();
        call.exchange.delayed_by_us.store(is_delayed, Relaxed);
        sleep(Duration::from_secs(receiving)).await;
        let error = layer.clone().oneshot(call).await.err().unwrap();
        assert_eq!((error.blame, start.elapsed().as_millis()), (blame, millis));
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_whole_request_on_a_stale_connection_is_sent_again_and_only_once() {
    for (blame, body, expected) in [
        (Blame::StaleConnection, Body::whole(REVIEW), 2),
        (Blame::StaleConnection, arriving().1, 1),
        (Blame::Webhook, Body::whole(REVIEW), 1),
    ] {
        let sent = &AtomicUsize::new(0);
        let fails = service_fn(|_| async move {
            sent.fetch_add(1, Relaxed);
            Err::<(), _>(CallError::new(blame, Reason::Hangup, ""))
        });
        assert!(Retry::new(IfStale::new(Default::default()), fails).oneshot(call(body)).await.is_err());
        assert_eq!(sent.load(Relaxed), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pooled_connection_is_closed_once_it_is_old() {
    use tokio::io::AsyncReadExt;
    let ((ours, mut theirs), start) = (tokio::io::duplex(64), Instant::now());
    let idle = super::pool::Idle::default();
    idle.put(crate::client::Link::new(crate::client::Connection::over(ours).await.unwrap(), None, false));
    tokio::select! {
        _ = idle.sweep() => {}
        read = theirs.read_u8() => assert_eq!((read.is_err(), start.elapsed().as_secs()), (true, 30)),
    }
}
