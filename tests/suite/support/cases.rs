//! The cases in `tests/cases/rules.txt`, whose head describes the format.

use serde_json::{Value, json};

use super::repository;

pub struct Case {
    pub line: usize,
    pub rule: String,
    pub subject: String,
    pub is_good: bool,
    /// Not every supported version accepts it, and so we must.
    pub is_contested: bool,
    pub patch: String,
}

pub fn read() -> Vec<Case> {
    read_from("rules")
}

pub fn read_from(file: &str) -> Vec<Case> {
    let text = std::fs::read_to_string(repository(&format!("tests/cases/{file}.txt"))).unwrap();
    let (mut cases, mut heading) = (Vec::new(), ("", ""));
    for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
        if let Some(rest) = line.strip_prefix('[') {
            heading = rest.split_once("] ").unwrap();
            continue;
        }
        let (verdict, operations) = line.split_once(' ').unwrap();
        assert!(matches!(verdict, "ok" | "bad" | "pass"), "line {}", index + 1);
        let patch = operations.split(" | ").map(|text| operation(&expand(text.trim()))).collect::<Vec<_>>().join(",");
        let (rule, subject) = (heading.0.to_owned(), heading.1.to_owned());
        cases.push(Case {
            line: index + 1,
            rule,
            subject,
            is_good: verdict != "bad",
            is_contested: verdict == "pass",
            patch: format!("[{patch}]"),
        });
    }
    cases
}

impl Case {
    /// What is wrong with the fault, or the lack of one, that we found for this case.
    pub fn disagreement(&self, fault: Option<&str>) -> Option<String> {
        let right = fault.map_or(self.is_good, |fault| !self.is_good && fault.ends_with(&format!("({})", self.rule)));
        (!right).then(|| format!("line {} [{}]: we found {fault:?}", self.line, self.rule))
    }
}

fn operation(text: &str) -> String {
    match text.splitn(3, ' ').collect::<Vec<_>>()[..] {
        [verb @ ("move" | "copy"), from, path] => json!({"op": verb, "from": from, "path": path}).to_string(),
        [verb, path, value] => format!(r#"{{"op":"{verb}","path":{},"value":{value}}}"#, Value::from(path)),
        [verb, path] => json!({"op": verb, "path": path}).to_string(),
        _ => panic!("not an operation: {text}"),
    }
}

fn expand(text: &str) -> String {
    let mut text = text.replace("$C", "/spec/containers/0").replace("$T", "/spec/template/spec");
    while let Some((before, rest)) = text.split_once("<a*") {
        let (count, after) = rest.split_once('>').unwrap();
        text = format!("{before}{}{after}", "a".repeat(count.parse().unwrap()));
    }
    text
}
