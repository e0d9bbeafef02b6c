//! Seeded random patches on a free-form document, where only the patch dialect decides.

use fastrand::Rng;
use serde_json::json;

use super::subject::Bench;
use crate::support::count;

const KEYS: &[&str] = &[
    "a", "a", "b", "list", "list", "map", "map", "nil", "new", "0", "1", "-1", "-", "2", "-3", "+1", "01", "", "s~1t",
    "~", "x",
];
const VALUES: &[&str] = &[
    "null",
    "null",
    "1",
    "1.0",
    "\"x\"",
    r#""\u0078""#,
    "\"<\"",
    r#""\u003c""#,
    "true",
    "{}",
    "[]",
    "[null]",
    "[1, 2]",
    r#"{"a": null}"#,
    r#"{"a": 1}"#,
    r#"{"a": 2, "a": 1}"#,
    r#"{"a": {"a": []}}"#,
    r#"[{"a": 1}, [1]]"#,
];

#[test]
#[ignore = "needs KUBEBUILDER_ASSETS"]
fn random_patches_apply_exactly_when_the_apiserver_applies_them() {
    let mut bench = Bench::start(&[("CHECKS", "apply")]);
    let (subject, mut random) = (bench.subject("widget"), Rng::with_seed(count("SEED", 1) as u64));
    let (total, mut applied, mut wrong) = (count("PATCHES", 3000), 0, Vec::new());
    let mut operations: Vec<String> = Vec::new();
    // A patch grows for as long as it applies, so that later operations meet what earlier ones left.
    for _ in 0..total {
        if operations.len() > 6 {
            operations.clear();
        }
        let next = operation(&mut random);
        let patch = format!("[{}]", operations.iter().chain([&next]).cloned().collect::<Vec<_>>().join(","));
        let (theirs, ours) = bench.play(&subject, &patch);
        if theirs.is_ok() != ours.is_none() {
            wrong.push(format!("{patch}\n  apiserver: {:?}\n  failopen: {ours:?}", theirs.as_ref().err()));
        }
        if let Ok(object) = theirs {
            applied += 1;
            operations.push(next);
            // The two must agree on the result too, which a test of the whole document shows.
            let test = json!({"op": "test", "path": "/spec/doc", "value": object["spec"]["doc"]});
            let patch = format!("[{},{test}]", operations.join(","));
            let (theirs, ours) = bench.play(&subject, &patch);
            wrong.extend((theirs.is_ok() != ours.is_none()).then_some(patch));
        }
    }
    println!("{total} patches, {applied} applied, {} disagreements", wrong.len());
    assert!(wrong.is_empty(), "{}", wrong[..wrong.len().min(10)].join("\n"));
    assert!(applied > total / 10 && applied < total * 9 / 10);
}

fn operation(random: &mut Rng) -> String {
    let mut pointer = || {
        let depth = *random.choice(&[1, 1, 1, 2, 2, 3]).unwrap();
        let keys: Vec<_> =
            (0..depth).map(|level| KEYS[random.usize(..if level == 0 { 9 } else { KEYS.len() })]).collect();
        format!("{}/spec/doc/{}", if random.u8(..30) == 0 { "junk" } else { "" }, keys.join("/"))
    };
    let (path, from) = (pointer(), pointer());
    let verb = random.choice(["add", "add", "remove", "replace", "move", "copy", "copy", "test", "test"]).unwrap();
    // Versions disagree on a test with no value.
    let value = if random.u8(..12) == 0 && verb != "test" {
        String::new()
    } else {
        format!(r#","value":{}"#, random.choice(VALUES).unwrap())
    };
    format!(r#"{{"op":"{verb}","path":"{path}","from":"{from}"{value}}}"#)
}
