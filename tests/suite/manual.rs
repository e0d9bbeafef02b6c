//! Holds the manual to the code, to itself and to its length.

use std::path::{Path, PathBuf};

use regex_lite::Regex;

use crate::support::repository;
use crate::support::sidecar::{command, run};

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

fn docs() -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path())
}

fn pages() -> impl Iterator<Item = PathBuf> {
    docs().chain(["README.md", "CHANGELOG.md", "SECURITY.md"].map(repository))
}

/// As GitHub makes them from the headings.
fn anchors(page: &str) -> Vec<String> {
    let headings = page.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches('#').trim());
    let is_dropped = |letter: char| !letter.is_alphanumeric() && !" -_".contains(letter);
    headings.map(|heading| heading.to_lowercase().replace(is_dropped, "").replace(' ', "-")).collect()
}

#[test]
fn every_link_leads_somewhere_and_the_readme_to_every_page() {
    let link = Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap();
    let mut broken = Vec::new();
    for page in pages() {
        for found in link.captures_iter(&read(&page)) {
            let target = if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has_anchor = |anchor: regex_lite::Match<'_>| anchors(&read(&target)).contains(&anchor.as_str().into());
            if !target.exists() || !found.get(2).is_none_or(has_anchor) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    let readme = read(repository("README.md"));
    assert!(docs().all(|page| readme.contains(&format!("(docs/{})", page.file_name().unwrap().display()))));
}

#[test]
fn every_flag_of_a_command_in_the_manual_exists() {
    let call = Regex::new(r"failopen (audit|inject|uninject|missed|check|status)\b([^|`>;\n]*)").unwrap();
    let mut checked = 0;
    for page in pages() {
        for found in call.captures_iter(&read(&page)) {
            let help = run(command(&[]).args([&found[1], "--help"]), "").stdout;
            let known: Vec<_> = help.split(|letter: char| !letter.is_alphanumeric() && letter != '-').collect();
            for flag in found[2].split([' ', '=']).filter(|word| word.starts_with("--")) {
                assert!(known.contains(&flag), "{}: {}", page.display(), &found[0]);
                checked += 1;
            }
        }
    }
    assert!(checked > 20, "{checked}");
}

#[test]
fn one_inject_command_is_recommended_everywhere() {
    let flags = "--strict --mark --events --rules-configmap failopen-rules";
    for page in ["README.md", "docs/quickstart.md", "docs/install.md"] {
        assert!(read(repository(page)).contains(flags), "{page}");
    }
    assert!(run(command(&[]).args(["inject", "-h"]), "").stdout.contains(flags));
}

#[test]
fn it_stays_short() {
    let words = |page| read(page).split_whitespace().count();
    let (all, quick_start) = (docs().map(words).sum::<usize>(), words(repository("docs/quickstart.md")));
    assert!(all < 18_000 && quick_start < 900, "{all} words, and {quick_start} in the quick start");
}

#[test]
fn what_names_a_version_names_the_present_one() {
    let version = env!("CARGO_PKG_VERSION");
    for (file, text) in [
        ("CHANGELOG.md", format!("\n## {version}\n")),
        ("deploy/helm/plugin.yaml", format!("\nversion: {version}\n")),
        ("README.md", format!("failopen-{version}-linux-amd64")),
        ("docs/quickstart.md", format!("failopen-{version}-linux-amd64")),
    ] {
        assert!(read(repository(file)).contains(&text), "{file} lacks {text}");
    }
    let lock = read(repository("Cargo.lock"));
    let aws_lc = lock.split("name = \"aws-lc-sys\"\nversion = \"").nth(1).unwrap().split('"').next().unwrap();
    assert!(read(repository("build.rs")).contains(&aws_lc.replace('.', "_")), "build.rs is for another aws-lc-sys");
}
