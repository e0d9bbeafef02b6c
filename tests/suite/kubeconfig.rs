//! Logging in to a cluster, and what stands between us and it. The server here is a broken proxy, and no apiserver.

use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::http::Message;
use crate::support::sidecar::{Sidecar, Volume};
use crate::support::webhook::Webhook;
use crate::support::{pki, wait_for, wait_until};

const EMPTY_LIST: &str = r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#;

/// `plugin` is a shell script beside the kubeconfig.
fn start(server: &Webhook, user: Value, plugin: &str) -> (Sidecar, Volume) {
    let cluster = json!({"server": format!("https://127.0.0.1:{}", server.port), "certificate-authority": "ca.crt"});
    let config = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": cluster}],
        "users": [{"name": "a", "user": user}],
    });
    let script = format!("#!/bin/sh\n{plugin}");
    let files = Volume::with(&[("config", &config.to_string()), ("ca.crt", &pki::CA.pem()), ("plugin", &script)]);
    std::fs::set_permissions(files.file("plugin"), PermissionsExt::from_mode(0o755)).unwrap();
    (Sidecar::start(server, &[("KUBECONFIG", &files.path("config")), ("SERVICE", "default/hook")]), files)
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
