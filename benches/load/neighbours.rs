//! What a large check costs the small requests beside it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::hostile;
use crate::support::http::{Connection, Message};
use crate::support::review::{self, post, review};
use crate::support::sidecar::Sidecar;
use crate::support::webhook::Webhook;

/// One runtime thread, and a patch of 100,000 operations being checked without pause.
pub fn run() {
    let webhook = Webhook::start();
    let sidecar = Sidecar::start(&webhook, &[("WORKERS", "1")]);
    let (_, patch, _) = hostile::patches().into_iter().find(|(name, ..)| *name == "100,000 operations").unwrap();
    let (large, small) = (post(&review("large")), post(&review("small")));
    let answers = [review::patch(&large, &patch), review::patch(&small, &review::good_patch())];
    let (large, small) = ((large, answers[0].clone()), (small, answers[1].clone()));
    webhook.script(move |request| answers[usize::from(review::uid(request) == "small")].clone());
    let time = |connection: &mut Connection, (request, answer): &(Message, Message)| {
        let start = Instant::now();
        let reply = connection.call(request).unwrap();
        let elapsed = start.elapsed();
        assert!(reply.body == answer.body, "the answer is not the webhook's own");
        elapsed
    };
    let done = AtomicBool::new(false);
    let (large_times, mut small_times) = thread::scope(|scope| {
        let large = scope.spawn(|| {
            let mut connection = sidecar.connect();
            let times: Vec<_> = (0..20).map(|_| time(&mut connection, &large)).collect();
            done.store(true, SeqCst);
            times
        });
        let mut connection = sidecar.connect();
        let small: Vec<_> =
            (0..1_000_000).take_while(|_| !done.load(SeqCst)).map(|_| time(&mut connection, &small)).collect();
        (large.join().unwrap(), small)
    });
    small_times.sort();
    let [p50, p99] = [50, 99].map(|rank| small_times[small_times.len() * rank / 100]);
    let (large, slowest) = (large_times.iter().sum::<Duration>() / 20, small_times[small_times.len() - 1]);
    println!(
        "\nbeside checks of {large:.0?}, small requests take: p50 {p50:.0?}, p99 {p99:.0?}, at most {slowest:.0?}"
    );
    // Every patch was judged to the end, and a small request does not wait for a large check.
    sidecar.wait_for_metric("requests_total", "reason=\"ok\"", (large_times.len() + small_times.len()) as f64);
    assert!(p99 < large / 4);
}
