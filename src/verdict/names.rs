//! The forms that Kubernetes requires of names, keys and paths.

pub(crate) fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && is_dns_part(name)
}

pub(crate) fn is_dns_subdomain(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_dns_part)
}

/// A label key, or anything else of the form `[prefix/]name`.
pub(crate) fn is_qualified_name(key: &str) -> bool {
    let (prefix_is_sound, name) =
        key.split_once('/').map_or((true, key), |(prefix, name)| (is_dns_subdomain(prefix), name));
    prefix_is_sound && !name.is_empty() && is_label_value(name)
}

/// Unlike a label key, this may have capitals in its prefix.
pub(crate) fn is_annotation_key(key: &str) -> bool {
    // Go lowers a dotted capital I to a plain one, where Rust adds a combining dot.
    is_qualified_name(key) || is_qualified_name(&key.replace('\u{130}', "i").to_lowercase())
}

pub(crate) fn is_label_value(value: &str) -> bool {
    let inner = |byte: u8| matches!(byte, b'-' | b'_' | b'.');
    value.is_empty() || (value.len() <= 63 && is_word(value, |byte| byte.is_ascii_alphanumeric(), inner))
}

/// An IANA service name.
pub(crate) fn is_port_name(name: &str) -> bool {
    name.len() <= 15 && is_dns_part(name) && !name.contains("--") && name.bytes().any(|byte| byte.is_ascii_lowercase())
}

/// A key of a ConfigMap or a Secret, which becomes a file name.
pub(crate) fn is_config_key(key: &str) -> bool {
    let plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.'));
    plain && (1..=253).contains(&key.len()) && key != "." && !key.starts_with("..")
}

/// The widest form that any version allows.
pub(crate) fn is_env_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'=')
}

pub(crate) fn is_header_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// What every object's name must be, whatever more its kind asks.
pub(crate) fn is_path_segment(name: &str) -> bool {
    !matches!(name, "." | "..") && !name.contains(['/', '%'])
}

pub(crate) fn has_no_backsteps(path: &str) -> bool {
    path.split('/').all(|part| part != "..")
}

pub(crate) fn is_descending_path(path: &str) -> bool {
    !path.starts_with('/') && has_no_backsteps(path)
}

fn is_dns_part(part: &str) -> bool {
    is_word(part, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(), |byte| byte == b'-')
}

/// Starts and ends with an `edge` byte, and has only those and `inner` ones.
fn is_word(text: &str, edge: impl Fn(u8) -> bool, inner: impl Fn(u8) -> bool) -> bool {
    text.bytes().next().is_some_and(&edge)
        && text.bytes().next_back().is_some_and(&edge)
        && text.bytes().all(|byte| edge(byte) || inner(byte))
}

/// Whether this could be a value of an enum in some later version, all of which start with a capital.
pub(crate) fn may_be_enum_value(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_uppercase()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
