//! The direction of imports, as `docs/architecture.md` states it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex_lite::Regex;

use crate::support::repository;

/// The text of a module, with its submodules and without its tests.
fn source(path: &Path) -> String {
    if path.is_dir() {
        return std::fs::read_dir(path).unwrap().map(|entry| source(&entry.unwrap().path())).collect();
    }
    let text = std::fs::read_to_string(path).unwrap();
    text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()
}

/// The first segment of each path that follows `prefix`.
fn named_after(prefix: &str, text: &str) -> BTreeSet<String> {
    let paths = Regex::new(&format!(r"(?:^|[^:\w]){prefix}::(\w+|\{{[^}}]*\}})")).unwrap();
    let word = Regex::new(r"\w+").unwrap();
    paths
        .captures_iter(text)
        .flat_map(|found| word.find_iter(found.get(1).unwrap().as_str()))
        .map(|word| word.as_str().to_owned())
        .collect()
}

#[test]
fn imports_point_down_the_list() {
    let manual = std::fs::read_to_string(repository("docs/architecture.md")).unwrap();
    let rows = manual.lines().filter(|line| line.starts_with("| `src/")).map(|row| row.split('|').nth(1).unwrap());
    let rows: Vec<_> = rows.collect();
    let rank = |module: &str| {
        let is_listed = |row: &&str| ["/", ".rs"].iter().any(|end| row.contains(&format!("`src/{module}{end}`")));
        rows.iter().position(is_listed).unwrap_or_else(|| panic!("the manual does not list src/{module}"))
    };
    // The manual lists the modules inside these two, and the other folders as a whole.
    let parts = ["tools", "sidecar"];
    let is_whole = |name: &String| !parts.contains(&&**name) && !["lib", "main", "mod"].contains(&&**name);
    for folder in ["", "tools/", "sidecar/"] {
        for path in std::fs::read_dir(repository(&format!("src/{folder}"))).unwrap().map(|it| it.unwrap().path()) {
            let Some(name) = Some(path.file_stem().unwrap().to_str().unwrap().to_owned()).filter(is_whole) else {
                continue;
            };
            let (text, module) = (source(&path), format!("{folder}{name}"));
            let inside =
                |part| named_after(&format!("crate::{part}"), &text).into_iter().map(move |it| format!("{part}/{it}"));
            for used in
                named_after("crate", &text).into_iter().filter(is_whole).chain(parts.into_iter().flat_map(inside))
            {
                assert!(rank(&used) >= rank(&module), "{module} imports {used}");
            }
        }
    }
}

#[test]
fn no_folder_has_a_circle_of_imports() {
    assert_no_circle(&repository("src"), "crate");
}

fn assert_no_circle(folder: &Path, module: &str) {
    let mut uses = BTreeMap::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let (name, text) = (path.file_stem().unwrap().to_str().unwrap().to_owned(), source(&path));
        let mut used = named_after(module, &text);
        if path.is_dir() {
            assert_no_circle(&path, &format!("{module}::{name}"));
            used.extend(named_after("super", &source(&path.join("mod.rs"))));
        } else {
            used.extend(named_after("super", &text));
        }
        used.remove(&name);
        uses.insert(name, used);
    }
    // What a file takes from `super` by a type's name or a function's, it takes from mod.rs, which uses every file.
    let (files, root) = (uses.keys().cloned().collect::<BTreeSet<_>>(), std::fs::read_to_string(folder.join("mod.rs")));
    let defined = |name: &String| {
        !files.contains(name)
            && root.as_ref().is_ok_and(|root| {
                Regex::new(&format!(r"(struct|enum|fn|type|trait|const) {name}\b")).unwrap().is_match(root)
            })
    };
    uses.remove("tests");
    uses.values_mut().filter(|used| used.iter().any(defined)).for_each(|used| used.extend(["mod".to_owned()]));
    let called = |file: &&String| {
        root.as_ref()
            .is_ok_and(|root| root.lines().any(|line| !line.starts_with("pub") && line.contains(&format!("{file}::"))))
    };
    uses.insert("mod".to_owned(), files.iter().filter(called).cloned().collect());
    while let Some(leaf) =
        uses.iter().find(|(_, used)| used.iter().all(|name| !uses.contains_key(name))).map(|(name, _)| name.clone())
    {
        uses.remove(&leaf);
    }
    assert!(uses.is_empty(), "in {}, a circle runs through some of {:?}", folder.display(), uses.keys());
}
