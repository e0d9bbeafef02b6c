//! What `audit` and `check --url` foretell, against what the apiserver then does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::plane::{Hook, Plane, assets};
use super::subject::{Bench, collection, subjects};
use crate::audit::{hook, ids, input};
use crate::authors::check;
use crate::support::manifest::{manifest, object, objects};
use crate::support::sidecar::{Volume, run};
use crate::support::webhook::{Act, Webhook};
use crate::support::{cases, chart, repository, review, wait_for, wait_until};

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

/// What the command in the help prints.
fn dump(plane: &Plane) -> String {
    let kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,namespaces,services,deployments,statefulsets,daemonsets,horizontalpodautoscalers";
    run(plane.tool("kubectl").args(["--kubeconfig", &plane.admin_kubeconfig(), "get", kinds, "-A", "-o", "yaml"]), "")
        .stdout
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_self_locked_webhook_cannot_start_until_the_cure_is_applied() {
    let plane = Plane::start_from(&assets("KUBEBUILDER_ASSETS"), &["--enable-aggregator-routing"]);
    plane.must("DELETE", "/api/v1/namespaces/default/services/hook", &Value::Null);
    for object in objects(&input(&[hook("a.example.test", json!({}))], &[])) {
        plane.must(
            "POST",
            &if object.get("webhooks").is_some() { CONFIGURATIONS.to_owned() } else { collection(&object, "default") },
            &object,
        );
    }
    let mut pod = object(&manifest("operator"), "Deployment", "operator")["spec"]["template"].take();
    pod["metadata"]["name"] = "own".into();
    let can_start = || plane.call("POST", "/api/v1/namespaces/default/pods?dryRun=All", &pod).status() == 201;
    wait_until("the lock", || !can_start());
    assert!(ids(&dump(&plane)).starts_with("self-lock"));

    let cure = json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["default"]}]});
    plane.must(
        "PATCH",
        &format!("{CONFIGURATIONS}/a"),
        &json!({"webhooks": [hook("a.example.test", json!({"namespaceSelector": cure}))]}),
    );
    wait_until("the cure", can_start);
    assert!(!ids(&dump(&plane)).contains("self-lock"));
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn hung_ignore_hooks_block_exactly_when_their_timeouts_add_up() {
    let (plane, webhook) = (Plane::start(), Webhook::start());
    let lane = |timeout| {
        let lane = plane.register(Hook { timeout, ..Hook::new(webhook.port, "Ignore") });
        plane.register_in(&lane, Hook { timeout, ..Hook::new(webhook.port, "Ignore") });
        (lane, ids(&dump(&plane)).contains("timeouts-add-up"))
    };
    let lanes = [lane(16), lane(18)];
    webhook.script(|_| Act::Hang(Vec::new()));
    std::thread::scope(|scope| {
        let blocked = lanes
            .each_ref()
            .map(|(lane, _)| scope.spawn(|| plane.call("POST", &collection(&review::pod(), lane), &review::pod())));
        assert_eq!(blocked.map(|call| call.join().unwrap().status() != 201), [false, true]);
    });
    assert_eq!(lanes.map(|(_, is_foretold)| is_foretold), [false, true]);
}

/// The first review that `check --url` sends for these objects.
fn built_review(webhook: &Webhook, objects: &[Value], flags: &[&str]) -> Value {
    let (first, files) = (Arc::new(Mutex::new(None)), Volume::with(&[("objects", &chart::text(objects, &[]))]));
    let seen = first.clone();
    webhook.script(move |request| {
        if request.json()["request"]["userInfo"]["username"] == "failopen-check" {
            seen.lock().unwrap().get_or_insert(request.json());
        }
        review::allow(request)
    });
    assert_eq!(check(webhook, &[&[&*files.path("objects")], flags].concat()).code, 0);
    first.lock().unwrap().take().unwrap()
}

/// A review's object, without what differs from one request to the next.
fn comparable(review: &Value) -> Value {
    let mut object = review["request"]["object"].clone();
    object["metadata"].as_object_mut().unwrap().retain(|key, _| !["managedFields", "namespace"].contains(&&**key));
    let text = object.to_string();
    let token = text.find("kube-api-access-").map(|start| &text[start..start + 21]);
    serde_json::from_str(&text.replace(token.unwrap_or("kube-api-access"), "kube-api-access")).unwrap()
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn a_definition_in_a_file_prunes_and_defaults_as_the_apiserver_does() {
    let mut bench = Bench::start(&[]);
    let (definition, mut widget) = (subjects()["definition"].take(), subjects()["widget"].take());
    let more = json!({"note": null, "colour": null, "code": null, "typo": 1, "routes": [{"name": "a", "typo": 1}], "limits": {"a": 1}});
    widget["spec"].as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let (real, both) = (bench.creation(widget.clone()), [definition, widget]);
    assert_eq!(comparable(&built_review(&bench.webhook, &both, &[])), comparable(&real.review.json()));

    let files = Volume::with(&[("objects", &chart::text(&both, &[]))]);
    for case in cases::read().iter().filter(|case| case.subject == "widget" && case.rule.starts_with("schema-")) {
        let is_refused = bench.play(&real, &case.patch).0.is_err();
        let output = check(&bench.webhook, &["--skip", "bare,reinvocation,update,finalizer", &files.path("objects")]);
        assert!(case.is_contested || output.code == i32::from(is_refused), "line {}: {}", case.line, output.stdout);
    }
}

#[test]
#[ignore = "needs NEWEST_ASSETS"]
fn the_pod_of_a_workload_is_the_one_that_its_controller_sends() {
    let (plane, webhook) = (Plane::with_policies(), Webhook::start());
    let _controllers = plane.start_controllers("deployment,replicaset,statefulset,job,replicationcontroller");
    let lane = plane.register(Hook::new(webhook.port, "Fail"));
    for name in ["deployment", "statefulset", "job", "controller"] {
        let (mut workload, sent) = (subjects()[name].take(), Arc::new(Mutex::new(None)));
        workload["metadata"]["name"] = name.into();
        let seen = sent.clone();
        webhook.script(move |request| {
            let (review, prefix) = (request.json(), "/request/object/metadata/generateName");
            if review.pointer(prefix).is_some_and(|it| it.as_str().unwrap().starts_with(name)) {
                seen.lock().unwrap().get_or_insert(review);
            }
            review::allow(request)
        });
        plane.must("POST", &collection(&workload, &lane), &workload);
        let real = wait_for("its pod", || sent.lock().unwrap().clone());
        workload["spec"]["template"]["spec"]["automountServiceAccountToken"] = false.into();
        let [built, real] = [built_review(&webhook, &[workload], &["--kind", "Pod"]), real].map(|review| {
            let (mut pod, keys) = (comparable(&review), |map: &Value| {
                BTreeSet::from_iter(map.as_object().into_iter().flat_map(|it| it.keys().cloned()))
            });
            // This apiserver lacks the plugin ServiceAccount.
            pod["spec"].as_object_mut().unwrap().retain(|key, _| !key.to_lowercase().contains("serviceaccount"));
            let metadata = &pod["metadata"];
            json!([keys(metadata), keys(&metadata["labels"]), metadata["ownerReferences"][0]["kind"], pod["spec"]])
        });
        assert_eq!(built, real, "{name}");
    }
}

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn the_review_that_check_builds_leads_to_the_verdict_of_the_real_one() {
    let (bench, judge) = (Bench::on(Plane::with_accounts(), &[]), failopen::harness::Judge::new(&[]).unwrap());
    let reason = |review: &Value, patch: &str| {
        let answer = review::patch(&review::post(review), &patch);
        judge.judge(review.to_string().as_bytes(), 200, &answer.body).unwrap().reason
    };
    let mut patches: BTreeMap<String, (Value, Vec<String>)> = BTreeMap::new();
    for case in cases::read().into_iter().filter(|case| !case.subject.contains(':')) {
        patches
            .entry(case.subject.clone())
            .or_insert((subjects()[&case.subject].take(), Vec::new()))
            .1
            .push(case.patch);
    }
    let recorded = std::fs::read_to_string(repository("tests/cases/recorded.jsonl")).unwrap();
    for case in recorded.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let request = serde_json::from_str::<Value>(case["request"].as_str().unwrap()).unwrap()["request"].take();
        let answer = BASE64_STANDARD.decode(case["response_base64"].as_str().unwrap_or_default()).unwrap();
        let patch = serde_json::from_slice::<Value>(&answer)
            .ok()
            .and_then(|it| BASE64_STANDARD.decode(it["response"]["patch"].as_str()?).ok());
        if let Some(patch) =
            patch.and_then(|it| String::from_utf8(it).ok()).filter(|_| request["operation"] == "CREATE")
        {
            // These were recorded without the plugin ServiceAccount.
            let mut object = request["object"].clone();
            if object["kind"] == "Pod" {
                object["spec"]["automountServiceAccountToken"] = false.into();
            }
            let built = built_review(&bench.webhook, &[object], &[]);
            let real = json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": request});
            assert_eq!(reason(&built, &patch), reason(&real, &patch), "{}", case["name"]);
        }
    }
    let accounts = format!("/api/v1/namespaces/{}/serviceaccounts", bench.namespace);
    bench.plane.must("POST", &accounts, &json!({"metadata": {"name": "shop"}}));
    // An older apiserver has other defaults.
    let is_newest = bench.plane.minor_version() >= 34;
    for (name, (object, patches)) in patches.into_iter().filter(|(name, _)| is_newest && name != "widget") {
        let (real, built) = (bench.subject(&name), built_review(&bench.webhook, &[object], &[]));
        let real = real.review.json();
        assert_eq!(comparable(&built), comparable(&real), "{name}");
        patches
            .iter()
            .filter(|patch| !patch.contains("/metadata/name"))
            .for_each(|patch| assert_eq!(reason(&built, patch), reason(&real, patch), "{name} {patch}"));
    }
}
