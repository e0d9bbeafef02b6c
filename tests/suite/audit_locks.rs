//! What `failopen audit` says of Fail hooks on pods.

use serde_json::{Value, json};

use crate::audit::{findings, not_in, on};
use crate::support::chart::{plain, text};
use crate::support::manifest::objects;

/// A webhook in a namespace of its own, whose Fail hook is on this resource in the namespaces that it `guards`.
pub fn guard(namespace: &str, resource: &str, guards: &[&str]) -> String {
    let mut chart = plain();
    chart[1]["spec"]["replicas"] = 2.into();
    chart[2]["metadata"]["name"] = namespace.into();
    let hook = &mut chart[2]["webhooks"][0];
    let selector =
        json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": guards}]});
    (hook["name"], hook["failurePolicy"]) = (format!("{namespace}.example.test").into(), "Fail".into());
    (hook["rules"], hook["namespaceSelector"]) = (on("", resource), selector);
    text(&chart, &[]).replace("\"demo\"", &format!("\"{namespace}\""))
}

fn locks(input: &str) -> Vec<String> {
    let show = |it: &Value| {
        format!("{} {} {}", it["severity"], it["id"], it["hook"]).replace('"', "").replace(".example.test", "")
    };
    findings(input).iter().map(show).filter(|line| line.contains("-lock")).collect()
}

#[test]
fn a_circle_of_any_length_is_found_and_only_its_own_hooks_are_named() {
    let ring = [guard("a", "pods", &["b"]), guard("b", "pods/binding", &["c"]), guard("d", "pods", &["a"])].concat();
    let closed = ring.clone() + &guard("c", "pods", &["a"]);
    assert_eq!(locks(&closed), ["error mutual-lock a", "error mutual-lock b", "error mutual-lock c"]);
    for (finding, refused) in findings(&closed).iter().zip(["b", "c", "a"]) {
        assert!(finding["message"].to_string().contains(&format!("pods of Deployment {refused}/hook")), "{finding}");
    }
    assert_eq!(locks(&(ring.clone() + &guard("c", "pods", &["elsewhere"]))), [""; 0]);
    assert_eq!(locks(&(ring.clone() + &guard("c", "pods/exec", &["a"]))), [""; 0]);
    assert_eq!(locks(&(ring.clone() + &guard("c", "pods", &["a"]).replace("\"Fail\"", "\"Ignore\""))), [""; 0]);
    let conditional = r#""matchConditions":[{"name":"a","expression":"true"}],"failurePolicy""#;
    let doubtful = ring + &guard("c", "pods", &["a"]).replace("\"failurePolicy\"", conditional);
    assert_eq!(locks(&doubtful), ["unknown mutual-lock a", "unknown mutual-lock b", "unknown mutual-lock c"]);
}

#[test]
fn a_binding_has_none_of_its_pods_labels() {
    let sparing_its_own = format!(r#""objectSelector":{},"failurePolicy""#, not_in("app", &["hook"]));
    for (resource, is_locked) in [("pods", false), ("pods/binding", true), ("*/*", true)] {
        let input = guard("a", resource, &["a"]).replace("\"failurePolicy\"", &sparing_its_own);
        assert_eq!(locks(&input) == ["error self-lock a"], is_locked, "{resource}");
    }
    let placed = guard("a", "pods/binding", &["a"]).replace("\"containers\"", r#""nodeName":"node","containers""#);
    assert_eq!(locks(&placed), [""; 0]);
}

#[test]
fn a_namespace_that_no_chart_renders_is_not_exempt_from_the_hook_of_another() {
    let exempting_itself = |name: &str| {
        let mut chart = objects(&guard(name, "pods", &[]));
        chart[2]["webhooks"][0]["namespaceSelector"] = not_in("home-of", &[name]);
        text(&chart, &[])
    };
    let both = exempting_itself("a") + &exempting_itself("b");
    let expected = ["error mutual-lock a", "error mutual-lock b", "unknown self-lock a", "unknown self-lock b"];
    assert_eq!(locks(&both), expected);
    assert!(findings(&both)[0]["message"].to_string().contains("the namespace b is not in the input"));
    let exempt =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "b", "labels": {"home-of": "a"}}});
    assert!(!locks(&(both + &text(&[exempt], &[]))).concat().contains("mutual"));
}

#[test]
fn two_circles_with_a_way_between_them_are_found_apart() {
    let edges = [("a", &["b"][..]), ("b", &["a", "c"]), ("c", &["d"]), ("d", &["e"]), ("e", &["d"])];
    let found = locks(&edges.map(|(name, guards)| guard(name, "pods", guards)).concat());
    assert_eq!(found, ["a", "b", "d", "e"].map(|name| format!("error mutual-lock {name}")));
}
