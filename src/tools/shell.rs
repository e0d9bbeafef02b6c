//! The commands that a report gives for a person to run.

/// A kubectl command as its words. An empty `namespace` is left out.
pub(crate) fn kubectl(namespace: &str, arguments: &[&str]) -> Vec<String> {
    let start: &[&str] = if namespace.is_empty() { &["kubectl"] } else { &["kubectl", "-n", namespace] };
    start.iter().chain(arguments).map(|&word| word.to_owned()).collect()
}

/// One line that a POSIX shell splits into these words.
pub(crate) fn to_shell(words: &[String]) -> String {
    let quote = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
    let word = |word: &String| {
        if !word.contains(char::is_control) {
            return quote(word);
        }
        // No portable quoting keeps a line break on one line, so the shell has printf write it.
        let escape = |letter: char| match letter {
            '\\' => r"\\".to_owned(),
            _ if letter.is_control() => letter.to_string().bytes().map(|byte| format!(r"\0{byte:03o}")).collect(),
            _ => letter.to_string(),
        };
        format!("\"$(printf %b {})\"", quote(&word.chars().map(escape).collect::<String>()))
    };
    words.iter().map(word).collect::<Vec<_>>().join(" ")
}
