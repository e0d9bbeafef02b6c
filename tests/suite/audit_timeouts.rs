//! What `failopen audit` says of timeouts that add up.

use serde_json::{Value, json};

use crate::audit::{definition, findings, hook, ids, input, not_in, on};
use crate::support::manifest::object;

fn messages(hooks: &[Value], more: &[Value]) -> Vec<String> {
    let found = findings(&input(hooks, more)).into_iter().filter(|it| it["id"] == "timeouts-add-up");
    found.map(|it| it["message"].as_str().unwrap().to_owned()).collect()
}

/// Two hooks of 20 s, each with its own changes.
pub fn pair(group: &str, resource: &str, changes: [(&str, Value); 2]) -> [Value; 2] {
    changes.map(|(scope, selector)| {
        let mut rules = on(group, resource);
        rules[0]["scope"] = scope.into();
        hook("a", json!({"timeoutSeconds": 20, "rules": rules, "namespaceSelector": selector}))
    })
}

#[test]
fn timeouts_add_up_only_for_hooks_that_one_request_can_meet() {
    let adds_up = |seconds: u8, selectors: [Value; 2]| {
        let hooks = selectors.map(|selector| hook("a", json!({"timeoutSeconds": seconds, "objectSelector": selector})));
        ids(&input(&hooks, &[])).contains("timeouts-add-up")
    };
    let is = |value| json!({"matchLabels": {"a": value}});
    assert!(adds_up(20, [is("x"), not_in("a", &["y"])]));
    assert!(
        !adds_up(16, [json!({}), json!({})])
            && !adds_up(20, [is("x"), is("y")])
            && !adds_up(20, [is("x"), not_in("a", &["x"])])
    );
}

#[test]
fn a_second_call_and_the_slowest_validating_hook_add_to_the_time() {
    let adds_up = |mutating: &[Value], validating: &[u8]| {
        let hooks = |all: &mut dyn Iterator<Item = Value>| all.map(|changes| hook("a", changes)).collect::<Vec<_>>();
        let validating = input(&hooks(&mut validating.iter().map(|it| json!({"timeoutSeconds": it}))), &[]);
        let validating = object(&validating.replace("Mutating", "Validating"), "ValidatingWebhookConfiguration", "a");
        ids(&input(&hooks(&mut mutating.iter().cloned()), &[validating])).contains("timeouts-add-up")
    };
    let again = |seconds: u8| json!({"timeoutSeconds": seconds, "reinvocationPolicy": "IfNeeded"});
    assert_eq!([&[24][..], &[5, 24], &[23, 23]].map(|it| adds_up(&[json!({})], it)), [true, true, false]);
    assert!(!adds_up(&[], &[30, 30]) && !adds_up(&[again(30)], &[]));
    assert_eq!([12, 11].map(|seconds| adds_up(&[again(seconds), json!({})], &[])), [true, false]);
    let in_any_group = json!({"timeoutSeconds": 20, "rules": on("*", "widgets")});
    assert!(adds_up(&[in_any_group.clone(), in_any_group], &[]));
    for (policy, expected) in [("Equivalent", true), ("Exact", false)] {
        let of_version = |version| {
            let rule = json!({"apiGroups": ["example.test"], "apiVersions": [version], "operations": ["*"], "resources": ["widgets"]});
            json!({"timeoutSeconds": 20, "matchPolicy": policy, "rules": [rule]})
        };
        assert_eq!(adds_up(&["v1", "v2"].map(of_version), &[]), expected);
    }
}

#[test]
fn a_rule_counts_only_in_the_scope_of_its_resource() {
    let mut of_cluster = definition("hook");
    of_cluster["spec"]["scope"] = "Cluster".into();
    let is = |value| json!({"matchLabels": {"a": value}});
    for (group, resource, more, expected) in [
        ("", "pods", &[][..], [false, true, false, false]),
        ("", "nodes/status", &[], [true, false, false, true]),
        ("", "namespaces", &[], [true, false, false, false]),
        ("example.test", "widgets", &[], [true, true, false, false]),
        ("example.test", "widgets", &[definition("hook")], [false, true, false, false]),
        ("example.test", "widgets", &[of_cluster], [true, false, false, true]),
    ] {
        let adds_up = |changes| !messages(&pair(group, resource, changes), more).is_empty();
        let scoped = |scopes: [&'static str; 2]| scopes.map(|scope| (scope, json!({})));
        let exclusive = [("*", is("x")), ("*", is("y"))];
        let cases = [scoped(["Cluster"; 2]), scoped(["Namespaced"; 2]), scoped(["Cluster", "Namespaced"]), exclusive];
        assert_eq!(cases.map(adds_up), expected, "{resource}");
    }
}

#[test]
fn the_hooks_that_every_pod_meets_are_named_before_those_that_it_must_ask_for() {
    let asked_for = |name| hook(name, json!({"timeoutSeconds": 30, "objectSelector": {"matchLabels": {"mesh": "on"}}}));
    let [first, second] = ["first", "second"].map(|name| hook(name, json!({"timeoutSeconds": 20})));
    let found = messages(&[asked_for("x"), asked_for("y"), first.clone(), second], &[]);
    assert!(found.len() == 1 && found[0].contains("a CREATE of pods may wait 40s, for a/first, a/second"), "{found:?}");
    let found = messages(&[asked_for("x"), first], &[]);
    assert!(found.len() == 1 && found[0].contains("with the labels that they ask for may wait 50s"), "{found:?}");
}

#[test]
fn the_same_webhooks_on_many_resources_are_one_finding() {
    let on_each = |index| pair("example.test", &format!("things{index}"), [("*", json!({})), ("*", json!({}))]);
    let found = messages(&(0..10).flat_map(on_each).collect::<Vec<_>>(), &[]);
    assert!(found.len() == 1 && found[0].contains("also add up on things1, things2, things3 and 6 more"), "{found:?}");
}
