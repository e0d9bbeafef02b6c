//! Each layer alone, over a stand-in for the rest of the stack, on a paused clock.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::channel::{Channel, Sender};
use hyper::{Request, Response};
use prometheus_client::metrics::gauge::Gauge;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tower::service_fn;

use super::budget::Budget;
use super::call::{Answer, Body, BufferedCall, Call, ClassifiedCall, NoAnswer, Outbound, Pending, Reply};
use super::deadline::{self, Timing};
use super::drain::Drain;
use super::fail_open::{self, Examiner};
use super::observe::{self, Observer};
use super::send::{Dialled, Paired};
use super::worker::Worker;
use super::{buffer, classify, headers, http};
use crate::policy::deadline::Deadline;
use crate::policy::{Action, Assessment, Judge, Policy};
use crate::sidecar::client::{Blame, CallError, Connection, SETTLED};
use crate::sidecar::config::values::Origin;
use crate::sidecar::telemetry::Telemetry;
use crate::verdict::Reason;

const REVIEW: &str = r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"u"}}"#;

fn call(body: Body) -> Call {
    Call::new(Request::post("/?timeout=10s").body(body).unwrap(), CancellationToken::new())
}

fn arriving() -> (Sender<Bytes, CallError>, Body) {
    let (sender, body) = Channel::new(8);
    (sender, Body::arriving(body))
}

fn ignoring() -> Arc<Judge> {
    let lookup = |name: &str| (name == "FAILOPEN_POLICY").then(|| "Ignore".to_owned());
    crate::sidecar::config::Judging::parse(&lookup).unwrap().judge.into()
}

fn budget(bytes: usize) -> Arc<Budget> {
    Budget::new(bytes, bytes, 1, Gauge::default())
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn forward(assessment: Assessment, body: Body) -> Result<Box<Reply>, Infallible> {
    Ok(Reply::new(Action::Forward, assessment, Some(Response::new(body))))
}

#[tokio::test(start_paused = true)]
async fn observe_tells_a_caller_that_left_from_one_that_timed_out() {
    let Telemetry { metrics, faults, events, .. } = Telemetry::new(false);
    let observer = Arc::new(Observer { metrics: metrics.clone(), faults, events, fallback: ignoring().fallback() });
    for (leaves_after, reason) in [(3, "cancelled"), (10, "timeout")] {
        let inner = service_fn(move |call: Call| async move {
            sleep(seconds(leaves_after)).await;
            call.hung_up.cancel();
            let mut reply = forward(Assessment::Sound(Reason::Ok), Body::default());
            reply.iter_mut().for_each(|reply| reply.waited = Some(call.arrived..Instant::now()));
            reply
        });
        observe::call(observer.clone(), inner, call(Body::default())).await.unwrap();
        assert!(metrics.render().contains(&format!(r#"outcome="abandoned",reason="{reason}"}} 1"#)));
    }
}

#[tokio::test(start_paused = true)]
async fn buffer_streams_a_stalled_sender_that_holds_most_of_the_budget() {
    let echo = service_fn(async |(call, whole): BufferedCall| {
        forward(Assessment::Unjudged(*whole.unwrap_err()), call.request.into_body())
    });
    let (mut sender, body) = arriving();
    sender.send_data("12345678".into()).await.unwrap();
    let reply = buffer::call(budget(10), echo, call(body)).await.unwrap();
    assert_eq!((reply.assessment.reason(), &*reply.request), (Reason::BufferFull, &b"12345678"[..]));
    sender.send_data("9".into()).await.unwrap();
    drop(sender);
    let copied = reply.response.map_frame(|frame| frame.map_data(|chunk| Bytes::copy_from_slice(&chunk)));
    assert_eq!(copied.collect().await.unwrap().to_bytes(), "123456789");
}

#[tokio::test(start_paused = true)]
async fn buffer_leaves_room_for_busy_connections_near_their_limit() {
    let inner = service_fn(async |(_, whole): BufferedCall| {
        forward(
            whole.map_or_else(|limit| Assessment::Unjudged(*limit), |_| Assessment::Sound(Reason::Ok)),
            Body::default(),
        )
    });
    for (open, reason) in [(5, Reason::Ok), (8, Reason::BufferFull)] {
        let (budget, (mut sender, body)) = (Budget::new(1 << 20, 1 << 20, 8, Gauge::default()), arriving());
        let _open = (0..open).map(|_| budget.try_connection().unwrap()).collect::<Vec<_>>();
        sender.send_data(vec![0; 1 << 20].into()).await.unwrap();
        drop(sender);
        assert_eq!(buffer::call(budget, inner, call(body)).await.unwrap().assessment.reason(), reason);
    }
}

#[tokio::test(start_paused = true)]
async fn classify_gives_a_policy_to_a_review_and_to_nothing_else() {
    let inner = service_fn(async |(_, review): ClassifiedCall| {
        forward(review.map_or_else(|assessment| *assessment, |_| Assessment::Sound(Reason::Ok)), Body::default())
    });
    for (body, reason, policy) in [(REVIEW, Reason::Ok, Some(Policy::Ignore)), ("{}", Reason::NotReview, None)] {
        let reply = classify::call(ignoring(), inner, (call(Body::default()), Ok(body.into()))).await.unwrap();
        assert_eq!((reply.assessment.reason(), reply.choice.map(|choice| choice.policy)), (reason, policy));
    }
}

#[tokio::test(start_paused = true)]
async fn fail_open_allows_only_what_is_the_webhooks_fault_and_closes_the_connection() {
    let examiner = Arc::new(Examiner {
        judge: ignoring(),
        worker: Worker::new(budget(1)),
        budget: budget(1),
        captures: None,
        host: None,
    });
    for (blame, partial, action) in [
        (Blame::Webhook, "", Action::Allow),
        (Blame::Webhook, r#"{"response":{"allowed":false"#, Action::Error),
        (Blame::Tls, "", Action::Error),
        (Blame::Untrusted, "", Action::Error),
        (Blame::Shortage, "", Action::Error),
        (Blame::Us, "", Action::Error),
    ] {
        let fails = service_fn(move |_| async move {
            Err::<Answer, _>(NoAnswer { error: CallError::new(blame, Reason::Hangup, ""), partial: partial.into() })
        });
        let review = ignoring().classify("/", Bytes::from(REVIEW)).unwrap();
        let reply = fail_open::call(examiner.clone(), fails, (call(Body::default()), Ok(review))).await.unwrap();
        assert_eq!((reply.action, headers::closes(&reply.response)), (action, true), "{blame:?}");
    }
}

fn timing() -> Arc<Timing> {
    Arc::new(Timing { deadline: Deadline::default(), budget: budget(1 << 20) })
}

#[tokio::test(start_paused = true)]
async fn the_deadline_leaves_the_webhook_its_floor_and_ends_when_the_caller_leaves() {
    let hangs = service_fn(|_| std::future::pending());
    for (receiving, has_left, blame, hundredths) in
        [(0, false, Blame::Webhook, 875), (8, false, Blame::Webhook, 950), (2, true, Blame::Us, 200)]
    {
        let (call, start) = (call(Body::default()), Instant::now());
        sleep(seconds(receiving)).await;
        has_left.then(|| call.hung_up.cancel());
        let failure = deadline::call(timing(), hangs, (call, Some(ignoring().fallback()))).await.err().unwrap();
        assert_eq!((failure.error.blame, start.elapsed().as_millis() / 10), (blame, hundredths));
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_reads_an_answer_that_has_arrived_and_not_one_that_trickles() {
    for (chunk, is_read) in [(20_000, true), (1, false)] {
        let late = service_fn(move |Outbound { expires, .. }| async move {
            tokio::time::sleep_until(expires.unwrap() + Duration::from_millis(1)).await;
            let (mut sender, body) = arriving();
            tokio::spawn(async move {
                for _ in 0..40 {
                    let _ = sender.send_data(vec![b' '; chunk].into()).await;
                    sleep(Duration::from_millis(1)).await;
                }
            });
            Ok(Response::new(body))
        });
        let result = deadline::call(timing(), late, (call(Body::default()), Some(ignoring().fallback()))).await;
        assert_eq!(result.is_ok(), is_read);
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_gives_back_the_time_in_which_we_had_no_cpu() {
    let stalled = service_fn(async |_| {
        tokio::task::yield_now().await;
        tokio::time::advance(Duration::from_millis(9500)).await;
        sleep(Duration::from_millis(500)).await;
        Ok(Response::new(Body::default()))
    });
    assert!(deadline::call(timing(), stalled, (call(Body::default()), Some(ignoring().fallback()))).await.is_ok());
}

/// Each dial gives the next of `errors`, and then a connection whose other end the test gets.
fn paired(errors: Vec<Blame>) -> (Arc<Paired>, mpsc::UnboundedReceiver<DuplexStream>, CancellationToken) {
    let ((ends, accepted), closed) = (mpsc::unbounded_channel(), CancellationToken::new());
    let (errors, closing) = (parking_lot::Mutex::new(errors.into_iter()), closed.clone());
    let dial = move || -> Pending<Dialled> {
        if let Some(blame) = errors.lock().next() {
            return Box::pin(std::future::ready(Err(CallError::new(blame, Reason::Unreachable, ""))));
        }
        let (ours, theirs) = duplex(4096);
        ends.send(theirs).unwrap();
        Box::pin(Connection::over(ours, false, closing.clone()))
    };
    (Paired::new(dial, None, Default::default()).into(), accepted, closed)
}

fn outbound() -> Outbound {
    Outbound { request: call(Body::whole(REVIEW)).request, expires: Some(Instant::now() + seconds(5)) }
}

async fn read(stream: &mut DuplexStream) -> String {
    let mut bytes = Vec::with_capacity(4096);
    stream.read_buf(&mut bytes).await.unwrap();
    String::from_utf8(bytes).unwrap()
}

async fn answer(stream: &mut DuplexStream) {
    assert!(read(stream).await.ends_with(REVIEW));
    stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn send_moves_an_unwritten_request_to_a_new_connection_and_never_a_written_one() {
    let (paired, mut accepted, closed) = paired(Vec::new());
    drop(accepted.recv().await);
    closed.cancelled().await;
    let (response, mut second) = tokio::join!(paired.clone().send(outbound()), async {
        let mut second = accepted.recv().await.unwrap();
        answer(&mut second).await;
        second
    });
    assert_eq!(response.unwrap().status(), 200);

    let (response, _) = tokio::join!(paired.send(outbound()), async move { read(&mut second).await });
    assert_eq!((response.err().unwrap().fault.reason, accepted.is_empty()), (Reason::Hangup, true));
}

#[tokio::test(start_paused = true)]
async fn send_takes_a_recent_refusal_for_its_own_and_dials_again_after_an_old_one() {
    let (refused, ..) = paired(vec![Blame::Webhook]);
    assert_eq!(refused.send(outbound()).await.err().unwrap().blame, Blame::Webhook);

    let (recovered, mut accepted, _) = paired(vec![Blame::Webhook]);
    sleep(seconds(1)).await;
    let (response, ()) =
        tokio::join!(recovered.send(outbound()), async { answer(&mut accepted.recv().await.unwrap()).await });
    assert_eq!(response.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn send_waits_out_a_shortage_and_then_does_not_blame_the_webhook_for_a_timeout() {
    let ((paired, accepted, _), start) = (paired(vec![Blame::Shortage; 100]), Instant::now());
    assert_eq!(paired.send(outbound()).await.err().unwrap().blame, Blame::Shortage);
    assert_eq!((start.elapsed(), accepted.len()), (seconds(5), 1));
}

/// A caller's connection to a stack that takes 7 s. The flag says whether a call has learnt that its caller left.
fn inbound(drain: Arc<Drain>, closing: CancellationToken) -> (DuplexStream, Arc<AtomicBool>) {
    let ((ours, theirs), has_left) = (duplex(4096), Arc::new(AtomicBool::new(false)));
    let noted = has_left.clone();
    let stack = service_fn(move |call: Call| {
        let noted = noted.clone();
        async move {
            noted.store(call.hung_up.run_until_cancelled(sleep(seconds(7))).await.is_none(), Relaxed);
            Ok(Response::new(Body::default()))
        }
    });
    let connection = http::Inbound::new(drain, closing, Arc::default(), &Origin::parse("http://localhost").unwrap());
    tokio::spawn(connection.serve(BufReader::new(ours), false, stack, Semaphore::new(0).into()));
    (theirs, has_left)
}

const GET: &[u8] = b"GET / HTTP/1.1\r\n\r\n";

#[tokio::test(start_paused = true)]
async fn a_connection_ends_with_its_pair_or_after_the_apiservers_own_idle_time() {
    let closing = CancellationToken::new();
    let (mut idle, _) = inbound(Arc::default(), closing.clone());
    sleep(SETTLED).await;
    let start = Instant::now();
    closing.cancel();
    assert_eq!((&*read(&mut idle).await, start.elapsed()), ("", Duration::ZERO));

    let (mut idle, _) = inbound(Arc::default(), CancellationToken::new());
    assert!(read(&mut idle).await.is_empty() && (91..=120).contains(&start.elapsed().as_secs()));
}

#[tokio::test(start_paused = true)]
async fn a_new_connection_whose_pair_has_ended_waits_briefly_for_its_first_call() {
    let (closing, start) = (CancellationToken::new(), Instant::now());
    closing.cancel();
    let [mut calling, mut silent] = [(); 2].map(|()| inbound(Arc::default(), closing.clone()).0);
    sleep(SETTLED / 2).await;
    calling.write_all(GET).await.unwrap();
    assert_eq!((&*read(&mut silent).await, start.elapsed()), ("", SETTLED));
    assert!(read(&mut calling).await.contains("connection: close"));
}

#[tokio::test(start_paused = true)]
async fn a_call_learns_that_its_caller_has_left() {
    let (mut caller, has_left) = inbound(Arc::default(), CancellationToken::new());
    caller.write_all(GET).await.unwrap();
    sleep(seconds(1)).await;
    drop(caller);
    sleep(seconds(1)).await;
    assert!(has_left.load(Relaxed));
}

#[tokio::test(start_paused = true)]
async fn a_drain_asks_a_caller_to_leave_and_closes_an_idle_one_only_when_all_are_quiet() {
    let (drain, start) = (Arc::new(Drain::default()), Instant::now());
    let [mut busy, mut idle] = [(); 2].map(|()| inbound(drain.clone(), drain.closing()).0);
    busy.write_all(GET).await.unwrap();
    drain.start();
    let closed = async { (read(&mut idle).await, start.elapsed().as_secs_f32().round()) };
    let (answer, closed, ()) = tokio::join!(read(&mut busy), closed, drain.wait_for_quiet(seconds(2)));
    assert!(answer.contains("connection: close"));
    assert_eq!(closed, (String::new(), 9.0));
}
