//! Logging in to a cluster, and what stands between us and it. The server here is a broken proxy, and no apiserver.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::http::{Connection, Message};
use crate::support::recording::Recording;
use crate::support::sidecar::{Sidecar, Volume, command, run};
use crate::support::webhook::Webhook;
use crate::support::{kubeconfig, review, wait_for, wait_until};

const EMPTY_LIST: &str = r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#;

/// `plugin` is a shell script beside the kubeconfig.
fn start(server: &Webhook, user: Value, plugin: &str) -> (Sidecar, Volume) {
    let script = format!("#!/bin/sh\n{plugin}");
    let files = Volume::with(&[("config", &kubeconfig(server.port, user)), ("plugin", &script)]);
    std::fs::set_permissions(files.file("plugin"), PermissionsExt::from_mode(0o755)).unwrap();
    (
        Sidecar::start(
            server,
            &[("KUBECONFIG", &files.path("config")), ("SERVICE", "default/hook"), ("EVENTS", "true")],
        ),
        files,
    )
}

fn with_plugin() -> Value {
    json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin", "interactiveMode": "Never"}})
}

#[test]
fn a_credential_plugin_gives_the_token() {
    let server = Webhook::start();
    let _running = start(&server, with_plugin(), r#"echo '{"kind": "ExecCredential", "status": {"token": "abc"}}'"#);
    assert_eq!(wait_for("a request", || server.take_last()).header("authorization"), Some("Bearer abc"));
}

#[test]
fn what_a_failing_plugin_prints_stays_out_of_the_log() {
    for plugin in ["echo hunter2; exit 1", r#"echo '{"status": "hunter2"}'"#] {
        let (sidecar, _files) = start(&Webhook::start(), with_plugin(), plugin);
        let line = sidecar.wait_for_log("cannot watch the cluster").to_string();
        assert!(line.contains("the credential plugin") && !line.contains("hunter2"), "{line}");
    }
}

#[test]
fn an_event_is_tried_again_after_a_429_and_not_after_a_403() {
    let (server, writes) = (Webhook::start(), Arc::new(Mutex::new(Vec::new())));
    let seen = writes.clone();
    // The same server is the webhook, whose every call fails.
    server.script(move |request| {
        let mut writes = seen.lock().unwrap();
        writes.extend(
            request
                .target()
                .contains("/events")
                .then(|| (Instant::now(), request.json()["involvedObject"]["name"].take())),
        );
        let code = if writes.len() < 3 { 429 } else { 403 };
        Message::response(
            code,
            json!({"kind": "Status", "status": "Failure", "code": code, "message": "hunter2"}).to_string(),
        )
    });
    let (sidecar, _files) = start(&server, json!({"token": "abc"}), "");
    for (name, failures) in [("first", 3.0), ("second", 4.0)] {
        let mut named = review::review("u");
        named["request"]["name"] = name.into();
        sidecar.call(&review::post(&named));
        sidecar.wait_for_metric("events_total", "failed", failures);
    }
    let writes = writes.lock().unwrap();
    assert!(writes[2].0 - writes[0].0 >= Duration::from_secs(3) && writes[3].1 == "second");
    assert!(!sidecar.wait_for_log("cannot write an Event").to_string().contains("hunter2"));
}

#[test]
fn a_watch_that_ends_at_once_backs_off() {
    let (server, watches) = (Webhook::start(), Arc::new(Mutex::new(Vec::new())));
    let times = watches.clone();
    server.script(move |request| {
        let is_watch = request.target().contains("watch=true");
        times.lock().unwrap().extend((is_watch && request.target().contains("mutating")).then(Instant::now));
        Message::response(200, if is_watch { "" } else { EMPTY_LIST })
    });
    let (sidecar, _files) = start(&server, json!({"token": "abc"}), "");
    wait_until("three watches", || watches.lock().unwrap().len() >= 3);
    let watches = watches.lock().unwrap();
    assert!(watches[2] - watches[0] >= Duration::from_secs(3));
    sidecar.wait_for_log("ended at once");
}

/// Tunnels each `CONNECT` to a server on loopback, and returns its URL with a count of them.
fn start_proxy(server: u16) -> (String, Arc<AtomicUsize>) {
    let (listener, tunnels) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (url, count) = (format!("http://{}", listener.local_addr().unwrap()), tunnels.clone());
    std::thread::spawn(move || {
        for caller in listener.incoming().take(100).flatten() {
            let mut connection = Connection::over(caller.try_clone().unwrap());
            assert_eq!(connection.read_head().unwrap().target(), format!("127.0.0.1:{server}"));
            count.fetch_add(1, SeqCst);
            connection.write(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let ends = [caller, TcpStream::connect(("127.0.0.1", server)).unwrap()];
            for (from, to) in [(0, 1), (1, 0)] {
                let [mut from, mut to] = [from, to].map(|end: usize| ends[end].try_clone().unwrap());
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    (url, tunnels)
}

#[test]
fn the_sidecar_and_the_commands_go_through_a_proxy() {
    let (server, _) = Recording::read().serve();
    let (proxy, tunnels) = start_proxy(server.port);
    let mut config: Value = serde_json::from_str(&kubeconfig(server.port, json!({"token": "abc"}))).unwrap();
    let direct = config.to_string();
    config["clusters"][0]["cluster"]["proxy-url"] = (&*proxy).into();
    let unusable = config.to_string().replace("http://", "ftp://user:hunter2@");
    let files = Volume::with(&[("direct", &direct), ("proxied", &config.to_string()), ("unusable", &unusable)]);
    let audit = |file, variables: &[(&str, &str)]| {
        let before = tunnels.load(SeqCst);
        let flags = ["audit", "--live", "--kubeconfig", &files.path(file)];
        let output = run(command(&[]).envs(variables.iter().copied()).args(flags), "");
        assert!(!output.stderr.contains("hunter2"), "{}", output.stderr);
        (output.stdout.contains("hook.example.test"), tunnels.load(SeqCst) > before)
    };
    assert_eq!([audit("proxied", &[]), audit("direct", &[("HTTPS_PROXY", &proxy)])], [(true, true); 2]);
    assert_eq!(audit("direct", &[("HTTPS_PROXY", &proxy), ("NO_PROXY", "127.0.0.1")]), (true, false));
    assert_eq!(audit("unusable", &[]), (false, false));

    let (before, webhook) = (tunnels.load(SeqCst), Webhook::start());
    let _sidecar = Sidecar::start(&webhook, &[("KUBECONFIG", &files.path("proxied")), ("SERVICE", "demo/hook")]);
    wait_until("a tunnel", || tunnels.load(SeqCst) > before);
}
