//! Mixed requests, while the certificate rotates, the webhook restarts, and both sides close connections.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::process::{descriptors, memory};
use crate::support::http::{Connection, Message};
use crate::support::review::{self, bad_patch, good_patch, outcome, padded, post};
use crate::support::sidecar::Sidecar;
use crate::support::webhook::Webhook;
use crate::support::{pki, wait_until};

const CLIENTS: u64 = 8;

/// The first letter of a uid says what the webhook is to answer.
fn answer(request: &Message) -> Message {
    match review::uid(request).chars().next() {
        Some('d') => review::deny(request, 403),
        Some('g') => review::patch(request, &good_patch()),
        Some('b') => review::patch(request, &bad_patch()),
        _ => review::allow(request),
    }
}

pub fn run(total: usize) {
    let webhook = Webhook::start();
    webhook.script(answer);
    let sidecar = Sidecar::start(&webhook, &[("POLICY", "Ignore")]);
    // `restarts` is odd while the webhook is down. A request holds `idle`, to keep idle connections idle.
    let (sent, restarts, in_outage, idle) =
        (AtomicUsize::new(0), AtomicUsize::new(0), AtomicUsize::new(0), RwLock::new(()));
    let (samples, started) = (Mutex::new(Vec::new()), Instant::now());
    let client = |seed| {
        let (mut random, mut open) = (Rng::with_seed(seed), None::<Connection>);
        while let Some(serial) = Some(sent.fetch_add(1, SeqCst)).filter(|&serial| serial < total) {
            let uid = format!("{}{serial}", random.choice(['a', 'd', 'g', 'g', 'b']).unwrap());
            let request = post(&padded(&uid, if random.u16(..500) == 0 { 500_000 } else { random.usize(..9000) }));
            let (_busy, before) = (idle.read().unwrap(), restarts.load(SeqCst));
            // The connection ends with the webhook's. The apiserver would notice that, and dial again.
            let mut call = || open.get_or_insert_with(|| sidecar.connect()).call(&request).inspect_err(|_| open = None);
            let reply = (0..3).find_map(|_| call().ok()).unwrap();
            open.take_if(|_| reply.header("connection").is_some() || random.u16(..200) == 0);

            assert_eq!(reply.json()["response"]["uid"], *uid);
            let is_right =
                if uid.starts_with('b') { outcome(&reply) == "allowed" } else { reply.body == answer(&request).body };
            let was_down = before % 2 == 1 || restarts.load(SeqCst) != before;
            let unanswered = matches!(
                reply.json()["response"]["auditAnnotations"]["failopen-reason"].as_str(),
                Some("unreachable" | "hangup")
            );
            assert!(is_right || (was_down && unanswered), "{uid}: {}", reply.text());
            in_outage.fetch_add(unanswered.into(), SeqCst);
        }
    };
    thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|seed| scope.spawn(move || client(seed))).collect();
        for round in (0..).take_while(|_| !clients.iter().all(|client| client.is_finished())) {
            thread::sleep(Duration::from_millis(200));
            samples.lock().unwrap().push([memory(&sidecar.process, "VmRSS"), descriptors(&sidecar.process) as f64]);
            disturb(round, &sidecar, &webhook, &restarts, &idle);
        }
    });

    let samples = samples.into_inner().unwrap();
    let most = |samples: &[[f64; 2]], field: usize| samples.iter().map(|sample| sample[field]).fold(0.0, f64::max);
    let (first, second) = samples.split_at(samples.len() / 2);
    let [memory, descriptors] = [0, 1].map(|field| [most(first, field), most(second, field)]);
    println!(
        "soak: {total} requests in {:.0?}; {} restarts, in which {} got no answer; {} requests moved to a new connection; \
         most in each half: {memory:.1?} MiB, {descriptors:?} descriptors",
        started.elapsed(),
        restarts.into_inner() / 2,
        in_outage.into_inner(),
        sidecar.metric("upstream_retries_total", ""),
    );
    assert!(memory[1] < memory[0] + 8.0 && descriptors[1] < descriptors[0] + 2.0 * CLIENTS as f64);
    assert_eq!(sidecar.metric("requests_total", ""), total as f64);
}

fn disturb(round: usize, sidecar: &Sidecar, webhook: &Webhook, restarts: &AtomicUsize, idle: &RwLock<()>) {
    match round % 5 {
        0 => sidecar.volume.publish_pair(&pki::CA.issue(|_| {})),
        1 => {
            restarts.fetch_add(1, SeqCst);
            webhook.stop();
            thread::sleep(Duration::from_millis(20));
            webhook.resume();
            // A refusal stands for a tenth of a second.
            thread::sleep(Duration::from_millis(100));
            restarts.fetch_add(1, SeqCst);
        }
        // As a webhook's idle timeout does. A request that raced with it would fail with no sidecar too.
        _ => {
            let _idle = idle.write().unwrap();
            // A caller that has just dialled again may have a pair that the webhook has yet to accept.
            wait_until("the callers' connections to close", || {
                webhook.close_connections();
                sidecar.metric("connections", "") == 0.0
            });
        }
    }
}
