//! The help, the completions, and the name by which the program speaks of itself.

use std::process::Command;

use crate::support::chart::{plain, text};
use crate::support::manifest::manifest;
use crate::support::sidecar::{Output, Volume, command, run};

/// Runs a script in which `kubectl failopen` finds the binary as kubectl does: by a link of another name.
fn as_plugin(script: &str, input: &str) -> Output {
    let folder = Volume::empty();
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_failopen"), folder.file("kubectl-failopen")).unwrap();
    let script = format!("kubectl() {{ \"kubectl-$1\" \"${{@:2}}\"; }}\n{script}");
    run(Command::new("/bin/bash").env_clear().env("PATH", folder.path("")).args(["-c", &script]), input)
}

#[test]
fn the_short_help_of_inject_fits_one_screen() {
    for help in [run(command(&[]).args(["inject", "-h"]), ""), as_plugin("kubectl failopen inject -h", "")] {
        let lines: Vec<_> = help.stdout.lines().collect();
        assert!(lines.len() < 24 && lines.iter().all(|line| line.len() <= 80), "{}", help.stdout);
        assert!(help.stdout.contains("--policy") && help.stdout.contains("Example:"), "{}", help.stdout);
    }
}

#[test]
fn a_build_from_source_asks_for_an_image_and_says_how_to_make_one() {
    let output = run(command(&[]).arg("inject"), manifest("operator"));
    assert_eq!((output.code, &*output.stdout), (2, ""));
    assert!(output.stderr.contains("give --image") && output.stderr.contains("release/build"), "{}", output.stderr);
}

#[test]
fn as_a_plugin_it_prints_no_command_under_its_own_name() {
    let scripts = ["", "audit", "inject", "uninject", "missed", "check", "status", "drain", "completion"]
        .map(|name| format!("kubectl failopen {name} --help"));
    let others = ["", "audit", "inject --image f -o admission-policy", "inject --unknown"];
    let own = regex_lite::Regex::new(r"(kubectl |-- )?failopen (audit|inject|uninject|missed|check|status)\b").unwrap();
    for script in scripts.into_iter().chain(others.map(|rest| format!("kubectl failopen {rest}"))) {
        let output = as_plugin(&script, &manifest("operator"));
        let printed = output.stdout + &output.stderr;
        assert!(printed.contains("kubectl failopen"), "{script}: {printed}");
        assert!(own.captures_iter(&printed).all(|found| found.get(1).is_some()), "{script}: {printed}");
    }
}

#[test]
fn the_command_that_cures_a_plugins_refusal_runs_as_printed() {
    let mut objects = plain();
    objects.retain(|object| object["kind"] != "MutatingWebhookConfiguration");
    let input = text(&objects, &[]);
    let refusal = as_plugin("kubectl failopen inject --image f --strict", &input);
    let next = refusal.stderr.lines().last().unwrap();
    assert!(refusal.code == 1 && next.starts_with("kubectl failopen inject "), "{}", refusal.stderr);
    assert_eq!(as_plugin(next, &input).code, 0);
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"
        source <(kubectl failopen completion bash)
        [[ $(complete -p failopen) =~ -F\ ([^ ]+) ]] && completer=${BASH_REMATCH[1]}
        offer() {
            COMP_WORDS=(failopen "$@") COMP_CWORD=$#
            $completer failopen "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[*]}"
        }
        offer unin; offer inject --keep; offer audit --output ''"#;
    let output = as_plugin(script, "");
    assert_eq!(output.stdout, "uninject\n--keep-port\ntext json\n", "{}", output.stderr);
    let unknown = run(command(&[]).args(["completion", "tcsh"]), "");
    assert!(unknown.code == 2 && unknown.stderr.contains("zsh"), "{}", unknown.stderr);
}
