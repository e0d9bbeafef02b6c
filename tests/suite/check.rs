//! `failopen check`.

use serde_json::{Value, json};

use crate::support::review::{self, bad_patch, pod, post, review};
use crate::support::sidecar::{Output, Settings, Volume, command, run};

const POD: &str = "# a pod
---
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
  - {name: app, image: app}
---
";

/// Each flag's file holds the given text, but the last one is piped in.
fn check(settings: Settings<'_>, files: &[(&str, &str)], (flag, piped): (&str, &[u8]), extra: &[&str]) -> Output {
    let (volume, mut command) = (Volume::with(files), command(settings));
    command.arg("check").args(files.iter().flat_map(|(flag, _)| [format!("--{flag}"), volume.path(flag)]));
    run(command.args([&format!("--{flag}"), "-"]).args(extra), piped)
}

#[test]
fn a_fault_is_explained_to_people_and_to_programs() {
    let patch = b"- {op: add, path: /spec/containers/0, value: {name: b, image: b}}\n\
        - {op: add, path: /spec/containers/0, value: {name: c, image: c}}\n\
        - {op: add, path: /spec/containers/1/ports, value: [{containerPort: 0}]}\n\
        - {op: add, path: /spec/containers/0, value: {name: d, image: d}}";
    let text = check(&[], &[("object", POD)], ("patch", patch), &[]);
    assert!(
        text.code == 1 && ["validate", "port-number", "hint:"].iter().all(|part| text.stdout.contains(part)),
        "{}",
        text.stdout
    );
    let report: Value =
        serde_json::from_str(&check(&[], &[("object", POD)], ("patch", patch), &["--output", "json"]).stdout).unwrap();
    let fields = ["verdict", "stage", "operation", "pointer", "rule"].map(|field| report[field].clone());
    assert_eq!(
        json!(fields),
        json!(["fault", "validate", 2, "/spec/containers/2/ports/0/containerPort", "port-number"])
    );
}

#[test]
fn repair_mends_a_patch_or_forwards_it() {
    let twice = json!([{"op": "copy", "from": "/spec/containers/0", "path": "/spec/containers/-"}]);
    for (patch, outcome) in [(bad_patch(), "repaired"), (twice, "forwarded")] {
        let output = check(
            &[("POLICY", "Repair")],
            &[("object", POD)],
            ("patch", patch.to_string().as_bytes()),
            &["-o", "json"],
        );
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(json!([output.code, report["policy"], report["outcome"]]), json!([1, "Repair", outcome]));
    }
}

#[test]
fn a_misspelt_kind_does_not_pass_in_silence() {
    assert_eq!(check(&[], &[("object", POD)], ("patch", b"[]"), &[]).stderr, "");
    assert!(
        check(&[], &[("object", &POD.replace("Pod", "POD"))], ("patch", b"[]"), &[]).stderr.contains("not built in")
    );
}

#[test]
fn an_old_object_makes_it_an_update() {
    let patch = br#"[{"op": "add", "path": "/spec/containers/0/args", "value": ["a"]}]"#;
    assert_eq!(check(&[], &[("object", POD)], ("patch", patch), &[]).code, 0);
    assert!(
        check(&[], &[("object", POD), ("old-object", POD)], ("patch", patch), &[]).stdout.contains("pod-immutable")
    );
}

#[test]
fn a_review_is_judged_under_the_servers_settings() {
    let (review, request) = (review("u").to_string(), post(&review("u")));
    let rules = [("RULES", "[{paths: [/a], policy: Fail}, {resources: [pods], policy: Ignore}]")];
    let output = check(&rules, &[("review", &review)], ("response", &review::patch(&request, &bad_patch()).body), &[]);
    assert!(
        output.code == 1 && output.stdout.contains("Ignore, by rule 1") && !output.stdout.contains("hunter2"),
        "{}",
        output.stdout
    );
    let denial = review::deny(&request, 500).body;
    assert_eq!(
        [&[][..], &[("ERROR_CODES", "500")]].map(|settings| check(
            settings,
            &[("review", &review)],
            ("response", &denial),
            &[]
        )
        .code),
        [0, 1]
    );
}

#[test]
fn files_are_read_as_people_save_them() {
    let utf16: Vec<u8> = format!("\u{feff}{:#}", pod()).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for object in [utf16, format!("\u{feff}{}", POD.replace('\n', "\r\n")).into()] {
        assert!(
            check(&[], &[("patch", &bad_patch().to_string())], ("object", &object), &[])
                .stdout
                .contains("missing-parent")
        );
    }
    // JSON keeps its spelling, which the apiserver can see.
    let float = br#"[{"op": "add", "path": "/spec/priority", "value": 1.0}]"#;
    assert_eq!(check(&[], &[("object", POD)], ("patch", float), &[]).code, 1);
}

#[test]
fn unusable_input_exits_two_with_its_cause() {
    let huge = vec![b' '; (64 << 20) + 1];
    let table: [(&[u8], &str); 6] = [
        (b"", "empty"),
        (b"kind: Pod\n  a: b: c", "line 2"),
        (b"a: 1\n---\nb: 2", "line 3: a second document"),
        (b"kind: Pod", "needs an apiVersion"),
        (b"a: 1\nb: \xe9", "line 2: this is not UTF-8"),
        (&huge, "over 64 MiB"),
    ];
    for (object, cause) in table {
        let output = check(&[], &[("patch", "[]")], ("object", object), &[]);
        assert!(
            output.code == 2 && output.stderr.contains("standard input") && output.stderr.contains(cause),
            "{}",
            output.stderr
        );
    }
}
