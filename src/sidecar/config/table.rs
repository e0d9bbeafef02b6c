//! Every setting, once: the parser takes its defaults from here, and `--help` and `/status` their lists.

pub(crate) const PREFIX: &str = "FAILOPEN_";

pub(crate) struct Setting {
    pub name: &'static str,
    /// Empty if there is none.
    pub default: &'static str,
    pub meaning: &'static str,
}

const fn setting(name: &'static str, default: &'static str, meaning: &'static str) -> Setting {
    Setting { name, default, meaning }
}

#[rustfmt::skip]
pub(crate) const SETTINGS: &[Setting] = &[
    setting("UPSTREAM", "", "Required. The webhook, as https://host:port or http://host:port"),
    setting("TLS_CERT", "", "PEM file with the certificate to serve, normally the webhook's own"),
    setting("TLS_KEY", "", "PEM file with its key. Both are required, unless one of the next two is set"),
    setting("TLS_DIR", "", "A folder of PEM files under any names; serve the pair that the webhook presents"),
    setting("TLS_CA_DIR", "", "A folder with the CA that signed the webhook's certificate; sign one like it"),
    setting("POLICY", "Inherit", "Ignore, Inherit, Repair, or Watch, whose other name is Fail"),
    setting("RULES", "", "A YAML or JSON list that sets the policy per request"),
    setting("RULES_FILE", "", "A file with more rules, which come first; it is read each second"),
    setting("ERROR_CODES", "", "Denials with these status codes (500,502-504) count as a bad answer"),
    setting("ERROR_MESSAGES", "", "So do denials whose message matches this regular expression"),
    setting("CHECKS", "validate", "How deep to look at a patch: apply, decode, validate or admit"),
    setting("KEEP", "", "A patch that removes one of these pointers is bad; * is any one segment"),
    setting("DROP_HAZARDS", "", "These hazards count as a bad patch: replica_set_template, finalizer_restored, root_under_non_root, incomplete"),
    setting("REPAIR", "false", "Mend a patch that fails only on missing parents or on removing what is absent"),
    setting("KUBECONFIG", "", "A file, or in-cluster: read schemas, and what admit and SERVICE need, from the cluster"),
    setting("SERVICE", "", "As namespace/name[:port]: act as Ignore where its hooks are Ignore now"),
    setting("EVENTS", "false", "Write a WebhookSkipped Event for what goes on without the webhook; needs KUBECONFIG"),
    setting("LISTEN_ADDR", ":19443", "TLS listener; no host means every address, IPv4 and IPv6"),
    setting("ADMIN_ADDR", ":19090", "Plain HTTP listener for /livez, /readyz, /metrics, /status, /dial and /drained"),
    setting("STATUS", "loopback", "Who may read /status: loopback for only the pod itself, or anyone"),
    setting("CLIENT_CA", "", "Require client certificates from the CA in this PEM file"),
    setting("UPSTREAM_CA", "", "Verify the webhook with this PEM file or folder; required for https beyond loopback"),
    setting("UPSTREAM_SERVER_NAME", "", "The name to send to the webhook and to verify it by"),
    setting("UPSTREAM_CERT", "", "A client certificate for the webhook; needs CLIENT_CA"),
    setting("UPSTREAM_KEY", "", "Its key"),
    setting("TIMEOUT", "", "Wait for the webhook at most this long"),
    setting("TIMEOUT_MARGIN", "", "Answer this long before the apiserver's timeout; unset, 1250ms under Ignore and Repair, else 0"),
    setting("SHUTDOWN_DELAY", "5s", "After SIGTERM, serve until it has been quiet for this long"),
    setting("SHUTDOWN_TIMEOUT", "25s", "After SIGTERM, serve for at most this long"),
    setting("SHUTDOWN_AFTER", "", "Also wait for the drain of the failopen on this admin port of the same pod"),
    setting("MAX_BODY", "16Mi", "A larger request or answer is streamed through unjudged"),
    setting("MAX_BUFFERED", "64Mi", "Body bytes held at once; past it, bodies are streamed through unjudged"),
    setting("MAX_CONNECTIONS", "1024", "Connections served at once; past it, new ones pass to the webhook unjudged"),
    setting("CAPTURE_DIR", "", "Keep the last 20 bad patches here, each with its review"),
    setting("WORKERS", "1", "Runtime threads. One costs least CPU, and serves thousands of calls a second"),
    setting("LOG", "info", "A level, or a tracing filter such as warn,failopen=debug"),
    setting("LOG_FORMAT", "json", "json or text"),
];

pub(crate) fn is_known(name: &str) -> bool {
    SETTINGS.iter().any(|setting| setting.name == name)
}

/// The variable that a misspelt name, without its prefix, most likely means.
pub(crate) fn nearest(name: &str) -> String {
    let likeness = |setting: &&Setting| (strsim::jaro_winkler(&name.to_uppercase(), setting.name) * 1000.0) as u32;
    format!("{PREFIX}{}", SETTINGS.iter().max_by_key(likeness).map_or("", |setting| setting.name))
}

pub(crate) fn help() -> String {
    let entry = |Setting { name, default, meaning }: &Setting| match *default {
        "" => format!("  {PREFIX}{name:21} {meaning}\n"),
        _ => format!("  {PREFIX}{name:21} {meaning} [default: {default}]\n"),
    };
    format!("Settings, as environment variables:\n{}", SETTINGS.iter().map(entry).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_setting_as_help_does() {
        let manual = include_str!("../../../docs/settings.md").replace('`', "");
        for Setting { name, default, meaning } in SETTINGS {
            let row = format!("| {PREFIX}{name} | {default} | {meaning} |").replace("|  |", "| |");
            assert!(manual.contains(&row), "docs/settings.md lacks: {row}");
        }
    }
}
