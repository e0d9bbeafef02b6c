//! Servers, clients and certificates for the tests. All of it is blocking, and all of it is on loopback.

pub mod cases;
pub mod chart;
pub mod hostile;
pub mod http;
pub mod manifest;
pub mod pki;
pub mod recording;
pub mod review;
pub mod sidecar;
pub mod webhook;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

/// Polls until `probe` gives a value, for at most a minute.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(3));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// A file of the repository.
pub fn repository(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The first code block that has this text, from a page of the manual.
pub fn manual_block(page: &str, text: &str) -> String {
    let page = std::fs::read_to_string(repository(&format!("docs/{page}.md"))).unwrap();
    let block = page.split("```").skip(1).step_by(2).find(|block| block.contains(text)).expect(text);
    block.split_once('\n').unwrap().1.to_owned()
}

/// The text of a kubeconfig for a server on loopback, whose certificate is from the test CA.
pub fn kubeconfig(port: u16, user: Value) -> String {
    let (server, ca) = (format!("https://127.0.0.1:{port}"), BASE64_STANDARD.encode(pki::CA.pem()));
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority-data": ca}}],
        "users": [{"name": "test", "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    config.to_string()
}

/// A count that a long run raises through the environment.
pub fn count(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

/// A port for a program that cannot be told to pick its own.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// For a crowd of connections.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}
