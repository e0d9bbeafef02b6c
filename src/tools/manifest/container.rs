//! A container, and what its arguments, its variables and their names tell.

use std::collections::BTreeSet;

use serde_json::Value;

use super::network::PortRef;
use super::value::{at, is_tcp, list, port, text, texts, views};
use crate::sidecar::config::table::PREFIX;

/// What a setting of failopen's says for the pod's own namespace. The kubelet fills it in.
pub(crate) const OWN_NAMESPACE: &str = "$(POD_NAMESPACE)";

/// The pointer to each field in which a container's probes and lifecycle hooks can refer to one of its ports.
pub(crate) fn handler_port_pointers() -> impl Iterator<Item = String> {
    let handlers = ["livenessProbe", "readinessProbe", "startupProbe", "lifecycle/preStop", "lifecycle/postStart"];
    let actions = |handler| ["httpGet", "tcpSocket", "grpc"].map(|action| format!("/{handler}/{action}/port"));
    handlers.into_iter().flat_map(actions)
}

views! {
    Container;
    ContainerPort;
    Mount;
    /// A container's or a pod's `securityContext`.
    Security;
}

/// A flag or a variable, and its value.
pub(crate) struct Setting<'v> {
    /// The name as it is written, dashes included. Empty for an argument that follows no flag.
    pub spelling: &'v str,
    /// The name in lower case.
    pub name: String,
    pub value: &'v str,
}

/// A port that is to have another number in the flag or the variable that is spelt so.
#[derive(Clone)]
pub(crate) struct Restatement {
    pub spelling: String,
    pub from: u16,
    pub to: u16,
}

/// A word of a container's command line, or the value of one of its variables, that a [`Restatement`] changes.
pub(crate) struct Rewrite<'v> {
    pub pointer: String,
    pub variable: Option<&'v str>,
    /// The flag before it, if it is a value in a word of its own.
    pub after_flag: Option<&'v str>,
    pub old: &'v str,
    pub new: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PreStop {
    Sleep {
        seconds: u64,
    },
    /// A hook whose duration the manifest does not show.
    Other,
}

impl Setting<'_> {
    /// A chart often writes a flag that is turned off, with an empty value or with `false`.
    pub fn is_on(&self) -> bool {
        !matches!(self.value, "" | "false")
    }
}

impl<'v> Container<'v> {
    pub fn name(self) -> &'v str {
        text(self.0, "/name")
    }

    pub fn image(self) -> &'v str {
        text(self.0, "/image")
    }

    /// Whether an init container keeps running beside the others.
    pub fn is_native_sidecar(self) -> bool {
        self.0.get("restartPolicy").is_some_and(|policy| policy == "Always")
    }

    pub fn ports(self) -> impl Iterator<Item = ContainerPort<'v>> {
        list(self.0, "/ports").map(ContainerPort)
    }

    pub fn tcp_port(self, wanted: PortRef<'_>) -> Option<ContainerPort<'v>> {
        self.ports().find(|port| port.is(wanted))
    }

    /// The pointers to where it declares a port by this name or number, and where its probes and hooks use that.
    pub fn port_references(self, wanted: PortRef<'_>) -> Vec<String> {
        let field = if wanted.name().is_some() { "name" } else { "containerPort" };
        let declared = self.port_pointer(wanted).map(|port| format!("{port}/{field}"));
        declared
            .into_iter()
            .chain(handler_port_pointers().filter(|it| *at(self.0, it) == Value::from(wanted)))
            .collect()
    }

    pub fn port_pointer(self, wanted: PortRef<'_>) -> Option<String> {
        self.ports().position(|port| port.is(wanted)).map(|index| format!("/ports/{index}"))
    }

    /// What changes if these ports get their new numbers. A flag may have its number in the next word.
    pub fn rewrites(self, restatements: &[Restatement]) -> Vec<Rewrite<'v>> {
        let restate = |name: &str, text: &str| {
            let named = restatements.iter().filter(|it| it.spelling == name);
            named.fold(text.to_owned(), |text, it| renumber(&text, it.from, it.to))
        };
        let (mut rewrites, mut last) = (Vec::new(), "");
        for field in ["/command", "/args"] {
            for (index, old) in list(self.0, field).enumerate().filter_map(|(index, it)| Some((index, it.as_str()?))) {
                let after_flag = Some(last).filter(|_| !restatements.iter().any(|it| old.contains(&it.spelling)));
                let word = |word: &'v str| {
                    let new = restate(word.split_once('=').map_or(last, |(name, _)| name), word);
                    last = Some(word.trim_end()).filter(|it| !it.is_empty()).unwrap_or(last);
                    new
                };
                let new = old.split_inclusive(char::is_whitespace).map(word).collect();
                rewrites.push(Rewrite { pointer: format!("{field}/{index}"), variable: None, after_flag, old, new });
            }
        }
        for (index, (name, old)) in self.variables().enumerate() {
            let (pointer, new) = (format!("/env/{index}/value"), restate(name, old));
            rewrites.push(Rewrite { pointer, variable: Some(name), after_flag: None, old, new });
        }
        rewrites.retain(|it| it.old != it.new);
        rewrites
    }

    pub fn mounts(self) -> impl Iterator<Item = Mount<'v>> {
        list(self.0, "/volumeMounts").map(Mount)
    }

    pub fn security(self) -> Security<'v> {
        Security(at(self.0, "/securityContext"))
    }

    pub fn has_cpu_limit(self) -> bool {
        !at(self.0, "/resources/limits/cpu").is_null()
    }

    /// Its command, and then its arguments.
    pub fn command_line(self) -> impl Iterator<Item = &'v str> + Clone {
        texts(self.0, "/command").chain(texts(self.0, "/args"))
    }

    /// Those, and the values of its variables.
    pub fn texts(self) -> impl Iterator<Item = &'v str> {
        self.command_line().chain(self.variables().map(|(_, value)| value))
    }

    pub fn settings(self) -> Vec<Setting<'v>> {
        let setting = |spelling: &'v str, value| Setting { spelling, name: spelling.to_lowercase(), value };
        let (mut settings, mut flag) = (Vec::new(), "");
        for word in self.command_line().flat_map(str::split_whitespace) {
            let (name, value) = word.split_once('=').unwrap_or((flag, word));
            settings.push(setting(name, value.trim_matches(['"', '\'', ';'])));
            flag = if word.starts_with('-') && !word.contains('=') { word } else { "" };
        }
        settings.extend(self.variables().map(|(name, value)| setting(name, value)));
        settings
    }

    /// Names and values. A value that comes from elsewhere is empty.
    pub fn variables(self) -> impl Iterator<Item = (&'v str, &'v str)> {
        list(self.0, "/env").map(|variable| (text(variable, "/name"), text(variable, "/value")))
    }

    /// The value of a variable that `value` refers to as a whole, as in `$(NAME)`, or else `value` itself.
    pub fn resolve(self, value: &'v str) -> &'v str {
        let Some(name) = value.strip_prefix("$(").and_then(|rest| rest.strip_suffix(')')) else { return value };
        let known = self.variables().filter(|(other, value)| *other == name && !value.is_empty());
        known.last().map_or(value, |(_, value)| value)
    }

    /// The variables whose value is not in the manifest.
    pub fn referred_variables(self) -> impl Iterator<Item = &'v str> {
        list(self.0, "/env").filter(|variable| !at(variable, "/valueFrom").is_null()).map(|it| text(it, "/name"))
    }

    /// The keys of this Secret that it takes variables from.
    pub fn keys_read_from(self, secret: &str) -> impl Iterator<Item = &'v str> {
        let sources = list(self.0, "/env").map(|variable| at(variable, "/valueFrom/secretKeyRef"));
        sources.filter(move |source| !source.is_null() && text(source, "/name") == secret).map(|it| text(it, "/key"))
    }

    /// One of failopen's settings, by its name less the prefix. It is empty if it comes from elsewhere.
    pub fn failopen_setting(self, name: &str) -> Option<&'v str> {
        self.variables().filter(|(key, _)| key.strip_prefix(PREFIX) == Some(name)).last().map(|(_, value)| value)
    }

    /// The same, as the kubelet expands it in this namespace.
    pub fn expanded_setting(self, name: &str, namespace: &str) -> Option<String> {
        Some(self.failopen_setting(name)?.replace(OWN_NAMESPACE, namespace).replace("$$", "$"))
    }

    pub fn is_failopen(self) -> bool {
        self.failopen_setting("UPSTREAM").is_some()
    }

    /// Whether some of failopen's settings may come from a ConfigMap or a Secret.
    pub fn has_outside_settings(self) -> bool {
        list(self.0, "/envFrom").len() > 0 || self.referred_variables().any(|name| name.starts_with(PREFIX))
    }

    /// The variables that hold the pod's address.
    pub fn pod_address_variables(self) -> impl Iterator<Item = &'v str> {
        let is_address = |variable: &&Value| text(variable, "/valueFrom/fieldRef/fieldPath") == "status.podIP";
        list(self.0, "/env").filter(is_address).map(|variable| text(variable, "/name"))
    }

    pub fn pre_stop(self) -> Option<PreStop> {
        let hook = Some(at(self.0, "/lifecycle/preStop")).filter(|hook| !hook.is_null())?;
        let words: Vec<_> = texts(hook, "/exec/command").flat_map(|word| word.split([' ', ';', '\n'])).collect();
        let slept = words.windows(2).find_map(|pair| match pair {
            [command, seconds] if command.ends_with("sleep") => seconds.trim_end_matches('s').parse().ok(),
            _ => None,
        });
        Some(at(hook, "/sleep/seconds").as_u64().or(slept).map_or(PreStop::Other, |seconds| PreStop::Sleep { seconds }))
    }

    /// Every port that it declares or probes, and every number in its arguments and variables.
    pub fn mentioned_ports(self) -> BTreeSet<u16> {
        let settings = self.settings();
        let digits = settings.iter().flat_map(|setting| setting.value.split(|c: char| !c.is_ascii_digit()));
        self.declared_ports().chain(digits.filter_map(|digits| digits.parse().ok())).collect()
    }

    /// The ports that it plainly listens on. A number in some URL of its arguments is not one.
    pub fn bound_ports(self) -> BTreeSet<u16> {
        let is_address = |Setting { name, value, .. }: &Setting<'_>| {
            !value.contains("://") && (value.contains(':') || name.contains("port"))
        };
        let addresses = self.settings().into_iter().filter(is_address);
        self.declared_ports().chain(addresses.filter_map(|it| it.value.rsplit(':').next()?.parse().ok())).collect()
    }

    fn declared_ports(self) -> impl Iterator<Item = u16> {
        let probed = handler_port_pointers().filter_map(move |pointer| port(self.0, &pointer));
        self.ports().filter_map(ContainerPort::number).chain(probed)
    }
}

impl<'v> ContainerPort<'v> {
    pub fn name(self) -> &'v str {
        text(self.0, "/name")
    }

    pub fn number(self) -> Option<u16> {
        port(self.0, "/containerPort")
    }

    pub fn host_port(self) -> Option<u16> {
        port(self.0, "/hostPort")
    }

    /// Whether this is the port that `wanted` refers to. Only a TCP port can be.
    pub fn is(self, wanted: PortRef<'_>) -> bool {
        is_tcp(self.0)
            && match wanted {
                PortRef::Number(number) => self.number() == Some(number),
                PortRef::Name(name) => self.name() == name,
            }
    }
}

impl<'v> Security<'v> {
    /// `runAsUser`, `runAsGroup` or `fsGroup`.
    pub fn id(self, field: &str) -> Option<u64> {
        self.0.get(field)?.as_u64()
    }

    /// The profile's type.
    pub fn seccomp(self) -> Option<&'v str> {
        at(self.0, "/seccompProfile/type").as_str()
    }

    pub fn sysctl(self, name: &str) -> Option<&'v str> {
        list(self.0, "/sysctls").find(|sysctl| text(sysctl, "/name") == name).map(|sysctl| text(sysctl, "/value"))
    }
}

impl<'v> Mount<'v> {
    pub fn name(self) -> &'v str {
        text(self.0, "/name")
    }

    /// The mount path, with no slash at its end.
    pub fn path(self) -> &'v str {
        text(self.0, "/mountPath").trim_end_matches('/')
    }

    pub fn sub_path(self) -> &'v str {
        text(self.0, "/subPath")
    }

    pub fn has_sub_path_expression(self) -> bool {
        !text(self.0, "/subPathExpr").is_empty()
    }
}

/// Changes the port in an address, which is its last number.
pub(crate) fn renumber(text: &str, from: u16, to: u16) -> String {
    let (head, tail) = text.split_at(text.trim_end_matches(|c: char| !c.is_ascii_digit()).len());
    let start = head.trim_end_matches(|c: char| c.is_ascii_digit());
    if head.strip_prefix(start) == Some(&from.to_string()) { format!("{start}{to}{tail}") } else { text.to_owned() }
}

/// Whether a text has this number, and not only as a part of a longer one.
pub(crate) fn has_number(text: &str, number: u16) -> bool {
    text.split(|c: char| !c.is_ascii_digit()).any(|digits| digits.parse() == Ok(number))
}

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
