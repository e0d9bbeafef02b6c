//! Holds the manual's page of flags and the manual pages to the code. `UPDATE_FIXTURES=1 cargo test reference` writes them.

use std::path::Path;

use clap::{Arg, Command, CommandFactory};

use super::Arguments;
use crate::tools::inject::TakenBack;

fn assert_current(path: &str, wanted: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if std::env::var_os("UPDATE_FIXTURES").is_some() {
        std::fs::write(&file, wanted).unwrap();
    }
    assert!(std::fs::read_to_string(file).unwrap() == wanted, "{path} is out of date: see docs/development.md");
}

fn root() -> Command {
    // clap_mangen would give no text for a flag that -h leaves out.
    let show_all = |command: Command| command.mut_args(|flag| flag.hide_short_help(false));
    let mut root = Arguments::command().disable_help_subcommand(true).mut_subcommands(show_all);
    root.build();
    root
}

fn list_item(flag: &Arg) -> String {
    let help = flag.get_long_help().or(flag.get_help()).unwrap().to_string().replace("\n\n", ". ").replace('\n', " ");
    let mut facts = Vec::new();
    if flag.get_action().takes_values() && !flag.is_hide_possible_values_set() {
        facts.push(flag.get_possible_values().iter().map(|it| it.get_name()).collect::<Vec<_>>().join(", "));
        facts.extend(flag.get_default_values().iter().map(|it| format!("default: {}", it.display())));
    }
    facts.retain(|fact| !fact.is_empty());
    let facts = if facts.is_empty() { String::new() } else { format!(" [{}]", facts.join("; ")) };
    format!("- `{flag}`: {help}{facts}\n")
}

#[test]
fn the_page_of_flags_is_current() {
    let (root, mut page) = (root(), "# Flags\n\nThis page is generated from `--help`.\n".to_owned());
    let mut seen = Vec::new();
    for command in root.get_subcommands() {
        page += &format!("\n## {}\n\n{}.\n", command.get_name(), command.get_about().unwrap());
        let flags = command.get_arguments().filter(|flag| !flag.is_hide_set() && flag.get_id() != "help");
        let (repeated, new): (Vec<_>, Vec<_>) = flags.partition(|flag| seen.contains(&list_item(flag)));
        seen.extend(new.iter().copied().map(list_item));
        if !new.is_empty() {
            page += &format!("\n{}", new.into_iter().map(list_item).collect::<String>());
        }
        if !repeated.is_empty() {
            let names: Vec<_> = repeated.iter().map(|flag| format!("`{flag}`")).collect();
            page += &format!("\nAs above: {}.\n", names.join(", "));
        }
        if command.get_name() == "inject" {
            page += &format!("\n{}.\n", TakenBack::help());
        }
    }
    assert_current("docs/flags.md", &page);
}

#[test]
fn the_manual_pages_are_current() {
    let root = root();
    for command in [&root].into_iter().chain(root.get_subcommands()) {
        let (page, mut text) = (clap_mangen::Man::new(command.clone()).source("failopen"), Vec::new());
        page.render(&mut text).unwrap();
        // The examples and the table of settings must keep their lines.
        let text = String::from_utf8(text).unwrap().replace(".SH EXTRA\n", ".SH NOTES\n.nf\n");
        assert_current(&format!("release/man/{}", page.get_filename()), &text);
    }
}
