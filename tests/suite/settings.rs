//! Settings, as the binary takes them.

use crate::support::pki::LEAF;
use crate::support::sidecar::{Sidecar, Volume, command, run};
use crate::support::webhook::Webhook;

#[test]
fn every_mistake_is_reported_at_once() {
    let settings = [
        ("POLICY", "open"),
        ("TIMEOUT", "5"),
        ("MAX_BODY", "lots"),
        ("RULES", "[{polcy: Ignore}]"),
        ("UPSTREAM_CERT", "c"),
        ("LOG", "verbose"),
        ("POLCY", "x"),
    ];
    let output = run(&mut command(&settings), "");
    assert_eq!(output.code, 2);
    let named = [
        "UPSTREAM:",
        "TLS_CERT:",
        "TLS_KEY:",
        "POLICY:",
        "TIMEOUT:",
        "MAX_BODY:",
        "RULES: rule 0: polcy:",
        "UPSTREAM_KEY:",
        "CLIENT_CA",
        "LOG:",
        "POLCY is not",
    ];
    assert!(named.iter().all(|name| output.stderr.contains(&format!("FAILOPEN_{name}"))), "{}", output.stderr);
}

#[test]
fn settings_that_cannot_work_together_are_refused() {
    let files = Volume::empty();
    files.publish_pair(&LEAF);
    let (cert, key) = (files.path("tls.crt"), files.path("tls.key"));
    let base = [("UPSTREAM", "https://127.0.0.1:1"), ("TLS_CERT", &cert), ("TLS_KEY", &key)];
    let table = [
        ("UPSTREAM", "https://hook.example.test:443", "UPSTREAM_CA"),
        ("UPSTREAM", "https://localhost:19443", "UPSTREAM"),
        ("ADMIN_ADDR", "127.0.0.1:19443", "ADMIN_ADDR"),
        ("CLIENT_CA", &key, "CLIENT_CA"),
        ("KUBECONFIG", &cert, "KUBECONFIG"),
        ("KUBECONFIG", "in-cluster", "KUBECONFIG"),
    ];
    for (name, value, blamed) in table {
        let output = run(&mut command(&[&base[..], &[(name, value)]].concat()), "");
        assert!(
            output.code == 2 && output.stderr.starts_with(&format!("failopen: FAILOPEN_{blamed}: ")),
            "{}",
            output.stderr
        );
    }
}

#[test]
fn values_are_read_as_typed_and_an_unknown_name_only_warns() {
    let settings = [
        ("POLICY", " ignore\n"),
        ("TIMEOUT", ""),
        ("MAX_BODY", "1mi"),
        ("LOG_FORMAT", "JSON"),
        ("PORT", "tcp://10.0.0.1:443"),
        ("TIMEOT", "1s"),
    ];
    let sidecar = Sidecar::start(&Webhook::start(), &settings);
    assert_eq!(sidecar.wait_for_log("listening")["policy"], "Ignore");
    sidecar.wait_for_log("FAILOPEN_TIMEOT is not a setting, and is ignored; the nearest is FAILOPEN_TIMEOUT");
}

#[test]
fn a_port_in_use_is_named() {
    let sidecar = Sidecar::start(&Webhook::start(), &[]);
    let taken = format!("127.0.0.1:{}", sidecar.port);
    let output = run(
        &mut command(&[
            ("UPSTREAM", "https://127.0.0.1:1"),
            ("TLS_CERT", "c"),
            ("TLS_KEY", "k"),
            ("LISTEN_ADDR", &taken),
        ]),
        "",
    );
    assert!(output.code == 1 && output.stderr.contains("FAILOPEN_LISTEN_ADDR: cannot listen"), "{}", output.stderr);
}

#[test]
fn help_lists_the_settings() {
    let output = run(command(&[]).arg("--help"), "");
    assert!(
        output.code == 0
            && output.stdout.contains("FAILOPEN_MAX_BUFFERED")
            && output.stdout.contains("[default: 64Mi]")
    );
}
