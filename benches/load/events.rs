//! What Events cost a call while the apiserver cannot take them. The servers here are no apiservers: they only fail.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::process::memory;
use crate::support::http::Message;
use crate::support::kubeconfig;
use crate::support::review::{self, bad_patch, outcome, post, review};
use crate::support::sidecar::{Sidecar, Volume};
use crate::support::webhook::{Act, Webhook};

const CALLS: usize = 20_000;

/// Every call is skipped, for a pod of its own, so the queue is full throughout. The sidecars take the calls in turn.
pub fn run() {
    let [webhook, down, busy, silent] = [(); 4].map(|()| Webhook::start());
    webhook.script(|request| review::patch(request, &bad_patch()));
    down.stop();
    busy.script(|_| Message::response(429, r#"{"kind": "Status", "code": 429}"#).with("retry-after", "1"));
    silent.script(|_| Act::Hang(Vec::new()));
    let cases = [
        ("Off", &down, "false"),
        ("The apiserver is down", &down, "true"),
        ("It answers 429", &busy, "true"),
        ("It is silent", &silent, "true"),
    ];
    let mut runs = cases.map(|(name, apiserver, events)| {
        let files = Volume::with(&[("config", &kubeconfig(apiserver.port, json!({"token": "abc"})))]);
        let sidecar = Sidecar::start(
            &webhook,
            &[("POLICY", "Ignore"), ("EVENTS", events), ("KUBECONFIG", &files.path("config"))],
        );
        (name, sidecar.connect(), Vec::<Duration>::new(), sidecar, files)
    });
    for index in 0..CALLS {
        let mut review = review("u");
        (review["request"]["namespace"], review["request"]["name"]) =
            (format!("team-{}", index % 50).into(), format!("web-{index}").into());
        let request = post(&review);
        for (_, connection, times, ..) in &mut runs {
            let start = Instant::now();
            let reply = connection.call(&request).unwrap();
            times.push(start.elapsed());
            assert_eq!(outcome(&reply), "allowed");
        }
    }
    println!("\n| Events | p50, µs | p99, µs | Memory, MiB | Events dropped |\n{}|", "| --- ".repeat(5));
    for (name, _, mut times, sidecar, _files) in runs {
        times.sort();
        let [p50, p99] = [50, 99].map(|rank| times[CALLS * rank / 100].as_micros());
        let (held, dropped) = (memory(&sidecar.process, "RssAnon"), sidecar.metric("events_total", "dropped"));
        println!("| {name} | {p50} | {p99} | {held:.1} | {dropped} |");
        // The base of the memory formula.
        assert!(held < 16.0);
    }
}
