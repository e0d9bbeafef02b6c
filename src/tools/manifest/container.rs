//! A container, and what its arguments and variables tell.

use std::collections::BTreeSet;

use serde_json::Value;

use super::service::PortRef;
use super::value::{at, is_tcp, list, port, text, texts, views};
use super::volume::Mount;
use crate::sidecar::config::table::PREFIX;

/// The pointer to each field in which a container's probes and lifecycle hooks can refer to one of its ports.
pub(crate) fn handler_port_pointers() -> impl Iterator<Item = String> {
    let handlers = ["livenessProbe", "readinessProbe", "startupProbe", "lifecycle/preStop", "lifecycle/postStart"];
    let actions = |handler| ["httpGet", "tcpSocket", "grpc"].map(|action| format!("/{handler}/{action}/port"));
    handlers.into_iter().flat_map(actions)
}

views! {
    Container;
    ContainerPort;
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
        let name = value.strip_prefix("$(").and_then(|rest| rest.strip_suffix(')'));
        let known = self.variables().filter(|(other, value)| Some(*other) == name && !value.is_empty());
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
