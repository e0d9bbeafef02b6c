//! `CHECKS=admit` against the apiserver's own plugins.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::{Value, json};

use super::random::{edit, graft};
use super::subject::{Bench, Subject};
use crate::support::{count, wait_until};

/// Each must be the one that is blamed at least once.
const SECURITY_RULES: [&str; 15] = [
    "pss-host-namespaces",
    "pss-privileged",
    "pss-capabilities",
    "pss-host-path",
    "pss-host-port",
    "pss-apparmor",
    "pss-selinux",
    "pss-seccomp",
    "pss-sysctl",
    "pss-volume-type",
    "pss-escalation",
    "pss-non-root",
    "pss-root-user",
    "pss-seccomp-required",
    "pss-drop-all",
];
const NEWER_RULES: [&str; 1] = ["pss-probe-host"];
const OTHER_RULES: [&str; 6] = [
    "limit-range-default",
    "limit-range-container",
    "limit-range-pod",
    "quota-demand",
    "priority-class",
    "runtime-class",
];

#[derive(Default)]
struct Tally {
    played: usize,
    blocked: usize,
    dropped: Vec<String>,
    missed: Vec<String>,
    rules: BTreeSet<String>,
}

impl Tally {
    fn play(&mut self, bench: &mut Bench, subject: &Subject, patch: &Value, context: &str) {
        let (theirs, ours) = bench.play(subject, &patch.to_string());
        self.played += 1;
        self.rules
            .extend(ours.iter().filter_map(|fault| Some(fault.rsplit_once('(')?.1.trim_end_matches(')').to_owned())));
        match (theirs, ours) {
            (Ok(_), Some(fault)) => self.dropped.push(format!("{context} {patch}\n  {fault}")),
            (Err(refusal), fault) if refusal.contains("is forbidden") => {
                self.blocked += 1;
                self.missed.extend(fault.is_none().then(|| format!("missed: {context} {patch}\n  {refusal:.260}")));
            }
            _ => {}
        }
    }

    fn assert_sound(&self, rules: &[&str]) {
        let Self { played, blocked, dropped, missed, .. } = self;
        println!(
            "{}\n{played} edits: {} dropped; {blocked} refused by a plugin, of which {} missed",
            missed.join("\n"),
            dropped.len(),
            missed.len()
        );
        assert!(dropped.is_empty(), "dropped good patches:\n{}", dropped.join("\n"));
        assert!(missed.len() * 50 <= *blocked);
        assert_eq!(rules.iter().find(|rule| !self.rules.contains(**rule)), None);
    }
}

fn start() -> Bench {
    Bench::start(&[("CHECKS", "admit"), ("KUBECONFIG", "admin")])
}

fn add(path: &str, value: Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

/// Changes reach the apiserver's caches and ours in their own time. A marker that is made after them shows both.
fn settle(bench: &mut Bench, pod: &Value, marker: &Value) {
    wait_until("both to see the change", || {
        let subject = bench.creation(pod.clone());
        bench.play(&subject, "[]").0.is_ok() && matches!(bench.play(&subject, &marker.to_string()), (Err(_), Some(_)))
    });
}

fn hardened() -> Value {
    let context = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let pod = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
    let spec =
        json!({"securityContext": pod, "containers": [{"name": "app", "image": "app:1", "securityContext": context}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "annotations": {"a": "b"}}, "spec": spec})
}

fn loosenings() -> Vec<Value> {
    let (pod, own) = (
        |field: &str, value| add(&format!("/spec/securityContext/{field}"), value),
        |field: &str, value| add(&format!("/spec/containers/0/securityContext/{field}"), value),
    );
    let annotation = |key: &str| add(&format!("/metadata/annotations/{key}"), json!("unconfined"));
    let mut all = vec![
        add("/spec/hostPID", json!(true)),
        add("/spec/hostUsers", json!(false)),
        add("/spec/volumes", json!([{"name": "a", "hostPath": {"path": "/a"}}])),
        add("/spec/volumes", json!([{"name": "a", "nfs": {"server": "a", "path": "/a"}}])),
        add("/spec/initContainers", json!([{"name": "setup", "image": "setup:1"}])),
        add("/spec/containers/0/ports", json!([{"containerPort": 80, "hostPort": 80}])),
        add("/spec/containers/0/livenessProbe", json!({"tcpSocket": {"host": "a", "port": 80}})),
        add("/spec/containers/0/securityContext", json!({"privileged": true})),
        annotation("container.apparmor.security.beta.kubernetes.io~1app"),
        annotation("container.seccomp.security.alpha.kubernetes.io~1app"),
        own("capabilities", json!({"drop": ["ALL"], "add": ["NET_ADMIN"]})),
        own("capabilities", json!({"drop": ["ALL"], "add": ["CHOWN"]})),
        own("capabilities", json!({"drop": ["NET_RAW"], "add": ["NET_BIND_SERVICE"]})),
        own("procMount", json!("Unmasked")),
        own("allowPrivilegeEscalation", json!(true)),
        own("runAsNonRoot", json!(false)),
        own("runAsUser", json!(0)),
        own("appArmorProfile", json!({"type": "Unconfined"})),
        own("seccompProfile", json!({"type": "Unconfined"})),
        pod("seccompProfile", Value::Null),
        pod("runAsNonRoot", Value::Null),
        pod("seLinuxOptions", json!({"type": "container_engine_t"})),
        pod("seLinuxOptions", json!({"role": "a"})),
    ];
    let sysctls = ["tcp_syncookies", "ip_local_reserved_ports", "tcp_fin_timeout", "tcp_rmem", "ip_forward"];
    all.extend(sysctls.map(|name| pod("sysctls", json!([{"name": format!("net.ipv4.{name}"), "value": "1"}]))));
    all
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn pod_security_agrees_at_every_level_and_version() {
    let (mut bench, mut tally, mut random) = (start(), Tally::default(), Rng::with_seed(count("SEED", 1) as u64));
    let (namespace, loosenings) = (format!("/api/v1/namespaces/{}", bench.namespace), loosenings());
    let (subject, marker) = (bench.creation(hardened()), json!([add("/spec/hostIPC", json!(true))]));
    let donor = super::subject::subjects()["rich"]["spec"].take();
    let versions = (0..=36).map(|minor| format!("v1.{minor}")).chain(["latest".to_owned()]);
    for (version, level) in
        versions.flat_map(|version| ["baseline", "restricted"].map(|level| (version.clone(), level)))
    {
        let label = |bench: &Bench, level| {
            let labels = json!({"pod-security.kubernetes.io/enforce": level, "pod-security.kubernetes.io/enforce-version": version});
            bench.plane.must("PATCH", &namespace, &json!({"metadata": {"labels": labels}}));
        };
        label(&bench, "privileged");
        wait_until("the namespace to open", || matches!(bench.play(&subject, &marker.to_string()), (Ok(_), None)));
        label(&bench, level);
        settle(&mut bench, &hardened(), &marker);
        let (object, context) = (subject.review.json()["request"]["object"].take(), format!("{level}:{version}"));
        loosenings.iter().for_each(|edit| tally.play(&mut bench, &subject, &json!([edit]), &context));
        for _ in 0..count("EDITS", 3000) / 300 {
            let first = random.choice(&loosenings).unwrap().clone();
            let choices = [
                random.choice(&loosenings).unwrap().clone(),
                edit(&mut random, &object, "/spec", &donor),
                graft(&mut random, &object, "/spec", &donor),
            ];
            let patch =
                Value::from_iter([random.choice(choices).unwrap()].into_iter().chain(random.bool().then_some(first)));
            tally.play(&mut bench, &subject, &patch, &context);
        }
    }
    let newer = if bench.plane.minor_version() >= 34 { &NEWER_RULES[..] } else { &[] };
    tally.assert_sound(&[&SECURITY_RULES, newer].concat());
}

fn amounts(random: &mut Rng) -> Value {
    let mut some = json!({});
    for (name, choices) in [
        ("cpu", ["50m", "200m", "1", "3"]),
        ("memory", ["16Mi", "128Mi", "1Gi", "3Gi"]),
        ("example.test/gpu", ["1"; 4]),
    ] {
        if random.u8(..if name.contains('/') { 12 } else { 3 }) < 2 {
            some[name] = (*random.choice(&choices).unwrap()).into();
        }
    }
    some
}

fn sizing(random: &mut Rng) -> Value {
    let container =
        json!({"name": "new", "image": "new:1", "resources": {"requests": amounts(random), "limits": amounts(random)}});
    let mut native = container.clone();
    native["restartPolicy"] = "Always".into();
    let choices = [
        add("/spec/containers/-", container.clone()),
        add("/spec/containers/-", json!({"name": "bare", "image": "bare:1"})),
        add("/spec/initContainers", json!([container])),
        add("/spec/initContainers", json!([native, {"name": "bare", "image": "bare:1"}])),
        add("/spec/containers/0/resources/limits", amounts(random)),
        add("/spec/containers/0/resources/requests", amounts(random)),
        add("/spec/activeDeadlineSeconds", json!(60)),
        add("/spec/priorityClassName", json!(random.choice(["urgent", "absent"]))),
        add("/spec/priority", Value::Null),
        add("/spec/runtimeClassName", json!(random.choice(["sandbox", "absent"]))),
        add("/spec/nodeSelector", json!({"sandbox": random.choice(["yes", "no"])})),
        add("/spec/overhead", json!({"cpu": random.choice(["100m", "1"])})),
    ];
    random.choice(choices).unwrap()
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn limit_ranges_quotas_and_classes_agree() {
    let (mut bench, mut tally, mut random) = (start(), Tally::default(), Rng::with_seed(count("SEED", 1) as u64));
    bench.plane.must(
        "POST",
        "/apis/scheduling.k8s.io/v1/priorityclasses",
        &json!({"metadata": {"name": "urgent"}, "value": 9}),
    );
    let sandbox = json!({"metadata": {"name": "sandbox"}, "handler": "a", "overhead": {"podFixed": {"cpu": "100m"}}, "scheduling": {"nodeSelector": {"sandbox": "yes"}}});
    bench.plane.must("POST", "/apis/node.k8s.io/v1/runtimeclasses", &sandbox);
    let resources =
        json!({"requests": {"cpu": "200m", "memory": "128Mi"}, "limits": {"cpu": "400m", "memory": "256Mi"}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": {"containers": [{"name": "app", "image": "app:1", "resources": resources}]}});
    let by_class = json!({"scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "NotIn", "values": ["urgent"]}]}});
    let namespaces = [
        (
            json!([{"type": "Container", "default": {"cpu": "500m", "example.test/gpu": "1"}}]),
            json!({}),
            "limits.memory",
        ),
        (
            json!([{"type": "Container", "min": {"memory": "64Mi"}, "max": {"cpu": "2"}}]),
            json!({"scopes": ["NotTerminating"]}),
            "limits.memory",
        ),
        (
            json!([{"type": "Container", "maxLimitRequestRatio": {"cpu": "4"}}]),
            json!({"scopes": ["NotBestEffort"]}),
            "memory",
        ),
        (json!([{"type": "Pod", "max": {"memory": "1200Mi"}, "min": {"cpu": "150m"}}]), by_class, "requests.cpu"),
    ];
    for (limits, mut spec, demand) in namespaces {
        bench.namespace = bench.plane.register(super::plane::Hook::new(bench.webhook.port, "Fail"));
        bench.webhook.script(crate::support::review::allow);
        let collection = |resource| format!("/api/v1/namespaces/{}/{resource}", bench.namespace);
        bench.plane.must(
            "POST",
            &collection("limitranges"),
            &json!({"metadata": {"name": "a"}, "spec": {"limits": limits}}),
        );
        spec["hard"] = json!({demand: "1T"});
        bench.plane.must("POST", &collection("resourcequotas"), &json!({"metadata": {"name": "a"}, "spec": spec}));
        bench.plane.must(
            "PATCH",
            &collection("resourcequotas/a/status"),
            &json!({"status": {"hard": spec["hard"], "used": {demand: "0"}}}),
        );
        let lacking = if demand.contains("cpu") { json!({}) } else { json!({"limits": {"cpu": "1"}}) };
        settle(
            &mut bench,
            &pod,
            &json!([add("/spec/containers/-", json!({"name": "b", "image": "b:1", "resources": lacking}))]),
        );
        let subject = bench.creation(pod.clone());
        for _ in 0..count("EDITS", 3000) / 8 {
            let patch = Value::from_iter((0..random.usize(1..4)).map(|_| sizing(&mut random)));
            tally.play(&mut bench, &subject, &patch, &limits.to_string());
        }
    }
    tally.assert_sound(&OTHER_RULES);
}
