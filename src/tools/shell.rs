//! Text for a terminal, and the commands that a report gives for a person to run.

use std::path::Path;

use indexmap::IndexSet;

/// Whether kubectl started this program, which it finds by this name.
pub(crate) fn is_plugin() -> bool {
    std::env::args_os().next().is_some_and(|path| Path::new(&path).ends_with("kubectl-failopen"))
}

/// What the operator types to run this program. A command that runs in the sidecar's container is always `failopen`.
pub(crate) fn program() -> &'static str {
    if is_plugin() { "kubectl failopen" } else { "failopen" }
}

/// A command of this program as its words.
pub(crate) fn failopen(arguments: &[&str]) -> Vec<String> {
    program().split(' ').chain(arguments.iter().copied()).map(str::to_owned).collect()
}

/// The first few different names, and how many more there are.
pub(crate) fn abbreviate(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 4;
    let names = Vec::from_iter(names.into_iter().map(|name| name.as_ref().to_owned()).collect::<IndexSet<_>>());
    match names.split_at_checked(SHOWN - 1).filter(|_| names.len() > SHOWN) {
        Some((shown, rest)) => format!("{} and {} more", shown.join(", "), rest.len()),
        None => names.join(", "),
    }
}

/// A control character, or one that shows as nothing or changes the direction of the text around it.
pub(crate) fn is_hidden(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
        || matches!(letter, '\u{feff}' | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}')
}

/// A kubectl command as its words. An empty `namespace` is left out.
pub(crate) fn kubectl(namespace: &str, arguments: &[&str]) -> Vec<String> {
    let start: &[&str] = if namespace.is_empty() { &["kubectl"] } else { &["kubectl", "-n", namespace] };
    start.iter().chain(arguments).map(|&word| word.to_owned()).collect()
}

/// One line that a POSIX shell splits into these words.
pub(crate) fn to_shell(words: &[String]) -> String {
    let quote = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
    let word = |word: &String| {
        if !word.contains(is_hidden) {
            return quote(word);
        }
        // No portable quoting keeps a line break on one line, so the shell has printf write it.
        let escape = |letter: char| match letter {
            '\\' => r"\\".to_owned(),
            _ if is_hidden(letter) => letter.to_string().bytes().map(|byte| format!(r"\0{byte:03o}")).collect(),
            _ => letter.to_string(),
        };
        format!("\"$(printf %b {})\"", quote(&word.chars().map(escape).collect::<String>()))
    };
    words.iter().map(word).collect::<Vec<_>>().join(" ")
}
