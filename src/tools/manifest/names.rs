//! What the name of a flag, a variable, a volume or an object suggests.

/// The words of a name, in lower case: `--tlsClientCAFile` and `TLS_CLIENT_CA_FILE` both give tls, client, ca, file.
pub(crate) fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut last, mut letters) = (String::new(), ' ', name.chars().peekable());
    while let Some(letter) = letters.next() {
        let ends_acronym = last.is_ascii_uppercase() && letters.peek().is_some_and(char::is_ascii_lowercase);
        if letter.is_ascii_uppercase() && (last.is_ascii_lowercase() || ends_acronym) {
            spaced.push(' ');
        }
        spaced.push(if letter.is_ascii_alphanumeric() { letter.to_ascii_lowercase() } else { ' ' });
        last = letter;
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

pub(crate) fn suggests_tls(name: &str) -> bool {
    ["cert", "tls", "ssl", "pki"].iter().any(|word| name.contains(word))
}

pub(crate) fn suggests_webhook(name: &str) -> bool {
    ["hook", "admission", "injector"].iter().any(|word| name.contains(word))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_has_the_same_words_however_it_is_spelt() {
        for name in ["--tlsClientCAFile", "TLS_CLIENT_CA_FILE", "-tls.client-ca-file"] {
            assert_eq!(super::words(name), ["tls", "client", "ca", "file"], "{name}");
        }
    }
}
