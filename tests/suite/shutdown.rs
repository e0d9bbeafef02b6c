//! What a webhook's preStop waits for.

use std::io::{ErrorKind, Write};
use std::thread;
use std::time::Duration;

use crate::support::http::{self, Connection, Message};
use crate::support::manifest::{inject, manifest, named, pod, setting};
use crate::support::review::{self, post, review};
use crate::support::sidecar::{Sidecar, command, run};
use crate::support::wait_until;
use crate::support::webhook::Webhook;

#[test]
fn asking_starts_no_drain_and_holds_up_no_lone_restart() {
    let sidecar = Sidecar::start(&Webhook::start(), &[]);
    assert_eq!(sidecar.get("/drained").text(), "not draining\n");
    assert_eq!(sidecar.get("/readyz").status(), 200);
}

/// Starts the drain while `busy` has a call, and sees that `/drained` on `asked` answers only once that is over.
fn assert_waits_for_the_call(webhook: &Webhook, busy: &Sidecar, asked: &Sidecar, start_drain: impl Fn()) {
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    webhook.script(move |request| (released.lock().unwrap().recv(), review::deny(request, 403)).1);
    thread::scope(|scope| {
        let call = scope.spawn(|| busy.call(&post(&review("u"))));
        wait_until("the call", || webhook.calls() == 1);
        start_drain();
        wait_until("the drain", || asked.get("/readyz").status() == 503);
        let mut waiting = http::tcp(asked.admin).unwrap();
        waiting.write_all(&Message::request("GET", "/drained", "").to_bytes()).unwrap();
        // Longer than both the delay and the wait for a drain to begin, either of which could end it too soon.
        waiting.set_read_timeout(Some(Duration::from_secs(3))).unwrap();
        assert_eq!(waiting.peek(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        waiting.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        drop(release);
        assert!(review::is_denial(&call.join().unwrap()));
        assert_eq!(Connection::over(waiting).read().unwrap().text(), "drained\n");
    });
}

#[test]
fn the_answer_comes_after_the_last_call_and_before_the_exit() {
    let webhook = Webhook::start();
    let mut sidecar = Sidecar::start(&webhook, &[("SHUTDOWN_DELAY", "1s")]);
    assert_waits_for_the_call(&webhook, &sidecar, &sidecar, || {
        let drain = run(command(&[("ADMIN_ADDR", &format!(":{}", sidecar.admin))]).arg("drain"), "");
        assert_eq!(drain.code, 0, "{}", drain.stderr);
    });
    assert_eq!(sidecar.process.exit_code(), Some(0));
}

#[test]
fn with_two_sidecars_the_pre_stop_waits_for_both() {
    let containers = pod(&inject(&manifest("two-ports"), &[]).stdout, "Deployment", "gate")["containers"].take();
    let [first, second] = ["failopen", "failopen-2"].map(|name| named(&containers, name));
    let waits_for = format!(":{}", containers[0]["lifecycle"]["preStop"]["httpGet"]["port"]);
    assert_eq!(setting(second, "ADMIN_ADDR"), waits_for);
    assert_eq!(format!(":{}", setting(second, "SHUTDOWN_AFTER")), setting(first, "ADMIN_ADDR"));
    assert_eq!([first, second].map(|it| setting(it, "SHUTDOWN_DELAY")), ["2s"; 2]);

    let webhook = Webhook::start();
    let mut first = Sidecar::start(&webhook, &[("SHUTDOWN_DELAY", "0")]);
    let mut second = Sidecar::start(&webhook, &[("SHUTDOWN_DELAY", "0"), ("SHUTDOWN_AFTER", &first.admin.to_string())]);
    assert_waits_for_the_call(&webhook, &first, &second, || {
        [&first, &second].iter().for_each(|it| it.process.terminate())
    });
    assert_eq!([first.process.exit_code(), second.process.exit_code()], [Some(0); 2]);
}
