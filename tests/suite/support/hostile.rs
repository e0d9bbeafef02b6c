//! Patches for [`super::review::pod`] that are meant to cost time or memory.

/// Each with its name, and the reason that it should be counted under.
pub fn patches() -> Vec<(&'static str, String, &'static str)> {
    let add = |path: &str, value: &str| format!(r#"{{"op":"add","path":"{path}","value":{value}}}"#);
    let from = |verb: &str, from: &str, path: &str| format!(r#"{{"op":"{verb}","from":"{from}","path":"{path}"}}"#);
    let list = |first: &[String], count: usize, each: &dyn Fn(usize) -> String| {
        format!("[{}]", first.iter().cloned().chain((0..count).map(each)).collect::<Vec<_>>().join(","))
    };
    let nested = |depth: usize| r#"{"a":"#.repeat(depth) + "{}" + &"}".repeat(depth);
    let label = |index| add(&format!("/metadata/labels/l{index}"), "\"v\"");
    let container = |index| add("/spec/containers/-", &format!(r#"{{"name":"c{index}","image":"i"}}"#));
    let bury = |_| {
        [add("/y", &nested(900)), from("move", "/x", &format!("/y{}", "/a".repeat(900))), from("move", "/y", "/x")]
            .join(",")
    };
    vec![
        ("100,000 levels", list(&[add("/x", &nested(100_000))], 0, &label), "check_limit"),
        (
            "990 levels, copied and tested",
            list(
                &[add("/x", &nested(990)), from("copy", "/x", "/y"), add("/y", &nested(990)).replace("add", "test")],
                0,
                &label,
            ),
            "ok",
        ),
        ("moves that nest without end", list(&[add("/x", "{}")], 200, &bury), "check_limit"),
        ("a pointer of 100,000 keys", list(&[add(&"/a".repeat(100_000), "1")], 0, &label), "check_limit"),
        ("100,000 operations", list(&[], 100_000, &label), "ok"),
        (
            "100,000 operations, the last one bad",
            list(&[], 100_000, &|index| if index < 99_999 { label(index) } else { add("/a/b", "1") }),
            "patch_apply",
        ),
        ("100,000 bad labels", list(&[], 100_000, &|index| label(index).replace("\"v\"", "\"@\"")), "patch_invalid"),
        ("50,000 containers", list(&[], 50_000, &container), "ok"),
        ("100,000 inserts at the front", list(&[add("/x", "[]")], 100_000, &|_| add("/x/0", "1")), "check_limit"),
        (
            "huge indices",
            list(
                &[add("/spec/containers/9223372036854775807", "1"), add("/spec/containers/-9223372036854775808", "1")],
                0,
                &label,
            ),
            "patch_apply",
        ),
        (
            "copies that double",
            list(&[add("/x", "{}")], 64, &|index| from("copy", "/x", &format!("/x/{index}"))),
            "patch_apply",
        ),
        ("two million values", list(&[add("/x", &format!("[{}1]", "1,".repeat(2_000_000)))], 0, &label), "check_limit"),
    ]
}
