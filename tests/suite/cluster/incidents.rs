//! The five incidents of `docs/recipes.md`: each without failopen, and with it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use super::plane::{Hook, Plane};
use super::subject::{admitted, collection};
use crate::support::http::Message;
use crate::support::manifest::objects;
use crate::support::review::{self, bad_patch, pod};
use crate::support::sidecar::{Process, Sidecar, Volume};
use crate::support::webhook::Webhook;
use crate::support::{manual_block, pki, repository, wait_until};

fn create(plane: &Plane, lane: &str, object: &Value) -> Message {
    plane.call("POST", &collection(object, lane), object)
}

/// Settings that the manual gives, so that what people paste is what is tested.
fn from_recipes(setting: &'static str) -> &'static str {
    assert!(
        std::fs::read_to_string(repository("docs/recipes.md")).unwrap().contains(setting),
        "docs/recipes.md lacks {setting}"
    );
    setting
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_key_under_absent_annotations() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let sidecars = [("POLICY", "Inherit"), ("POLICY", "Ignore"), ("REPAIR", "true")]
        .map(|setting| Sidecar::start(&webhook, &[setting]));
    let ports = [webhook.port, sidecars[0].port, sidecars[1].port, sidecars[2].port];
    let lanes = ports.map(|port| plane.register(Hook::new(port, "Ignore")));
    webhook.script(|request| review::patch(request, &bad_patch()));
    let [without, inherit, ignore, repair] = lanes.map(|lane| create(&plane, &lane, &pod()));

    assert!(admitted(without).unwrap_err().contains("doc is missing path"));
    assert_eq!((inherit.status(), ignore.status(), repair.status()), (201, 201, 201));
    assert!(
        ignore
            .header("warning")
            .unwrap()
            .contains("failopen: dropped the webhook's patch (hook.default.svc/mutate): operation 0")
    );
    assert_eq!(ignore.json()["metadata"]["annotations"], Value::Null);
    assert_eq!(repair.json()["metadata"]["annotations"]["webhook-test"], "hunter2");
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_volume_injected_again_strands_a_pod_in_terminating() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let sidecar = Sidecar::start(&webhook, &[("RULES", from_recipes("[{finalizerRemoval: true, policy: Ignore}]"))]);
    let lanes = [webhook.port, sidecar.port].map(|port| plane.register(Hook::new(port, "Fail")));
    webhook.script(|request| match request.json()["request"]["operation"].as_str() {
        Some("DELETE") => review::allow(request),
        _ => {
            let volume = json!({"name": "device", "hostPath": {"path": "/dev/sgx"}});
            review::patch(request, &json!([{"op": "add", "path": "/spec/volumes/-", "value": volume}]))
        }
    });
    let mut held = pod();
    held["metadata"]["finalizers"] = json!(["example.test/hold"]);
    held["spec"]["volumes"] = json!([{"name": "scratch"}]);

    let [without, with] = lanes.map(|lane| {
        assert_eq!(create(&plane, &lane, &held).json()["spec"]["volumes"][1]["name"], "device");
        let item = collection(&held, &lane) + "/web";
        plane.must("DELETE", &item, &Value::Null);
        let removal = admitted(plane.call("PATCH", &item, &json!({"metadata": {"finalizers": null}})));
        (removal.is_ok(), plane.get(&item).status())
    });
    assert_eq!((without, with), ((false, 200), (true, 404)));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn an_empty_500_breaks_attach() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let rules = from_recipes("[{operations: [CONNECT], resources: [pods/attach], policy: Ignore}]");
    let sidecar = Sidecar::start(&webhook, &[("RULES", rules)]);
    let [without, with] = [webhook.port, sidecar.port].map(|port| {
        let lane = plane.register(Hook { validating: true, ..Hook::new(port, "Fail") });
        assert_eq!(create(&plane, &lane, &pod()).status(), 201);
        collection(&pod(), &lane) + "/web"
    });
    let connect = |item: &str, how: &str| {
        admitted(plane.call("POST", &format!("{item}/{how}?container=app&stdout=true&command=sh"), &Value::Null))
    };

    webhook.script(|_| Message::response(500, ""));
    assert!(connect(&without, "attach").unwrap_err().contains(r#"an error on the server ("")"#));
    assert!(connect(&with, "attach").is_ok());
    assert!(connect(&with, "exec").unwrap_err().contains("failed calling webhook"));
    webhook.script(|request| review::deny(request, 403));
    assert!(connect(&with, "attach").unwrap_err().contains("denied the request"));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_fail_hook_on_all_pods_is_scaled_to_zero() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let (upstream, ca) = (format!("https://localhost:{}", webhook.port), Volume::with(&[("ca.crt", &pki::CA.pem())]));
    let variables = objects(&manual_block("recipes", "apps.example.test/managed")).remove(0);
    let rules = variables[0]["value"].as_str().unwrap();
    let settings = [
        ("UPSTREAM", &*upstream),
        ("UPSTREAM_CA", &ca.path("ca.crt")),
        ("UPSTREAM_SERVER_NAME", "hook.default.svc"),
        ("RULES", rules),
    ];
    let standalone = Sidecar::start(&webhook, &settings);
    let [without, with] = [webhook.port, standalone.port].map(|port| plane.register(Hook::new(port, "Fail")));
    let elsewhere = plane.register(Hook { path: "/other", ..Hook::new(standalone.port, "Fail") });
    let mut managed = pod();
    managed["metadata"] = json!({"generateName": "managed-", "labels": {"apps.example.test/managed": "true"}});
    assert_eq!(create(&plane, &with, &managed).status(), 201);

    webhook.stop();
    assert!(admitted(create(&plane, &without, &pod())).unwrap_err().contains("failed calling webhook"));
    assert_eq!(create(&plane, &with, &pod()).status(), 201);
    assert!(admitted(create(&plane, &with, &managed)).unwrap_err().contains("failopen: the webhook is unreachable"));
    let others = [
        create(&plane, &with, &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}})),
        create(&plane, &elsewhere, &pod()),
    ];
    assert_eq!(others.map(|reply| reply.status()), [500; 2]);
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_webhook_is_terminated_in_the_middle_of_traffic() {
    let plane = Plane::start();
    let (mut webhook, port) = webhook_process();
    let failures = failures_while(&plane, &plane.register(Hook::new(port, "Fail")), || webhook.terminate());
    assert!(failures.len() > IDLE_CONNECTIONS + WRITERS, "{failures:?}");
    assert_eq!(webhook.exit_code(), Some(0));

    let behind_sidecar = |policy| {
        let (webhook, port) = webhook_process();
        let upstream = format!("https://127.0.0.1:{port}");
        let sidecar = Sidecar::start(&Webhook::start(), &[("UPSTREAM", &upstream), ("POLICY", policy)]);
        (plane.register(Hook::new(sidecar.port, "Fail")), webhook, sidecar)
    };

    // The preStop hook holds the webhook's signal back until failopen has drained. Under `Fail`, every call that
    // succeeds has reached the webhook.
    let (lane, _webhook, mut sidecar) = behind_sidecar("Fail");
    assert_eq!(failures_while(&plane, &lane, || sidecar.process.terminate()), [""; 0]);
    assert_eq!(sidecar.process.exit_code(), Some(0));

    // With no such hook, the kubelet signals both at once. The apiserver's connections end with the webhook's, and
    // each can lose the one request that crosses its close. failopen answers every other.
    let (lane, webhook, mut sidecar) = behind_sidecar("Ignore");
    let failures =
        failures_while(&plane, &lane, || [&webhook, &sidecar.process].into_iter().for_each(Process::terminate));
    let crossed_close = |error: &String| !error.contains("failopen") && !error.contains("connection refused");
    assert!(failures.len() <= IDLE_CONNECTIONS + WRITERS && failures.iter().all(crossed_close), "{failures:?}");
    assert!(sidecar.metric("requests_total", "allowed") > 0.0);
    assert_eq!(sidecar.process.exit_code(), Some(0));
}

const WRITERS: usize = 4;
/// The most that the apiserver keeps to one webhook.
const IDLE_CONNECTIONS: usize = 25;

/// The errors of the requests that fail in steady traffic, with `event` in the middle of it.
fn failures_while(plane: &Plane, lane: &str, event: impl FnOnce()) -> Vec<String> {
    let (sent, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let path = collection(&pod(), lane) + "?dryRun=All";
    let write = || {
        let turns = (0..25_000).take_while(|_| !done.load(SeqCst)).inspect(|_| _ = sent.fetch_add(1, SeqCst));
        turns.filter_map(|_| admitted(plane.call("POST", &path, &pod())).err()).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        let writers = [(); WRITERS].map(|()| scope.spawn(write));
        wait_until("traffic", || sent.load(SeqCst) > 100);
        event();
        let before = sent.load(SeqCst);
        wait_until("more traffic", || sent.load(SeqCst) > before + 400);
        done.store(true, SeqCst);
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    })
}

/// The example webhook, which exits at SIGTERM without draining.
fn webhook_process() -> (Process, u16) {
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_failopen")).with_file_name("examples").join("webhook");
    assert!(program.exists(), "run `cargo build --examples` first");
    let files = Volume::empty();
    files.publish_pair(&pki::LEAF);
    let mut command = Command::new(program);
    command.args([
        "--listen",
        "127.0.0.1:0",
        "--tls-cert",
        &files.path("tls.crt"),
        "--tls-key",
        &files.path("tls.key"),
    ]);
    let mut process = Process(command.stdout(Stdio::piped()).spawn().unwrap());
    let line = BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (process, line.rsplit(':').next().unwrap().parse().unwrap())
}
