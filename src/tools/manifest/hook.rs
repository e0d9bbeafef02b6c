//! One entry of a webhook configuration, or the conversion webhook of a definition. These are read, and never edited.

use std::collections::BTreeSet;

use serde_json::Value;

use super::object::{Kind, Object};
use super::value::{at, bytes, list, text, texts, views};
use crate::sidecar::config::ServiceName;
use crate::sidecar::tls::CaBundle;
use crate::verdict::Selector;
use crate::verdict::defaults::HOOK_TIMEOUT_SECONDS;
use crate::verdict::hook_rules::{Resource, has_rule_for, is_served};
use crate::verdict::types::Table;

pub(crate) const PODS: Resource<'_> = Resource { group: "", version: "v1", name: "pods" };

/// These have a controller overwrite the `caBundle`: cert-manager's, and OpenShift's.
const CA_INJECTION: [&str; 3] = [
    "cert-manager.io/inject-ca-from",
    "cert-manager.io/inject-ca-from-secret",
    "service.beta.openshift.io/inject-cabundle",
];

views! {
    /// A CustomResourceDefinition.
    Definition;
}

#[derive(Clone, Copy)]
pub(crate) struct Hook<'v> {
    pub configuration: Object<'v>,
    /// Its position there.
    pub index: usize,
    entry: &'v Value,
}

impl<'v> Hook<'v> {
    pub fn all_in(configuration: Object<'v>) -> impl Iterator<Item = Self> + Clone {
        list(configuration.0, "/webhooks").enumerate().map(move |(index, entry)| Self { configuration, index, entry })
    }

    pub fn all_in_each(configurations: &'v [Value]) -> impl Iterator<Item = Self> + Clone {
        configurations.iter().flat_map(|configuration| Self::all_in(Object(configuration)))
    }

    /// It has a `clientConfig`, is Fail, and has no rules. Its name is that of the definition.
    pub fn converting(definition: Definition<'v>) -> Option<Self> {
        Some(Self { configuration: Object(definition.0), index: 0, entry: definition.conversion_webhook()? })
    }

    pub(super) fn check_all_in(configuration: Object<'v>) -> Result<(), String> {
        let is_known = |(key, value): (&String, &Value)| match key.as_str() {
            "webhooks" => value.is_array() || value.is_null(),
            key => matches!(key, "apiVersion" | "kind" | "metadata"),
        };
        if configuration.api_version() != "admissionregistration.k8s.io/v1"
            || !configuration.0.as_object().into_iter().flatten().all(is_known)
        {
            return Err("it must be of version v1, with nothing but metadata and a list of webhooks".to_owned());
        }
        let mut faults = Self::all_in(configuration).filter_map(|hook| Some((hook.index, hook.unusable_field()?)));
        faults.next().map_or(Ok(()), |(index, field)| Err(format!("webhook {index}: {field} is missing or not valid")))
    }

    fn unusable_field(self) -> Option<&'static str> {
        let unset_or = |field: &str, is_valid: &dyn Fn(&Value) -> bool| {
            self.entry.get(field).is_none_or(|it| it.is_null() || is_valid(it))
        };
        let is_rule = |rule: &Value| {
            ["/operations", "/apiGroups", "/apiVersions", "/resources"].iter().all(|field| list(rule, field).len() > 0)
        };
        let is_called = self.service().is_some_and(|service| !service.name.is_empty())
            || !text(self.entry, "/clientConfig/url").is_empty();
        let fields = [
            ("name", !self.name().is_empty()),
            ("clientConfig", is_called),
            ("failurePolicy", unset_or("failurePolicy", &|policy| policy == "Ignore" || policy == "Fail")),
            ("timeoutSeconds", unset_or("timeoutSeconds", &|seconds| matches!(seconds.as_u64(), Some(1..=30)))),
            ("rules", unset_or("rules", &|rules| rules.as_array().is_some_and(|rules| rules.iter().all(is_rule)))),
            ("namespaceSelector", unset_or("namespaceSelector", &Value::is_object)),
            ("objectSelector", unset_or("objectSelector", &Value::is_object)),
        ];
        fields.into_iter().find(|(_, is_valid)| !is_valid).map(|(field, _)| field)
    }

    pub fn name(self) -> &'v str {
        if self.is_conversion() { self.configuration.name() } else { text(self.entry, "/name") }
    }

    pub fn is_conversion(self) -> bool {
        self.configuration.kind() == Some(Kind::Definition)
    }

    pub fn is_mutating(self) -> bool {
        self.configuration.kind_name().starts_with("Mutating")
    }

    pub fn kind(self) -> &'static str {
        if self.is_mutating() { "mutating" } else { "validating" }
    }

    pub fn failure_policy(self) -> &'static str {
        if self.ignores() { "Ignore" } else { "Fail" }
    }

    pub fn ignores(self) -> bool {
        text(self.entry, "/failurePolicy") == "Ignore"
    }

    pub fn is_reinvoked(self) -> bool {
        text(self.entry, "/reinvocationPolicy") == "IfNeeded"
    }

    pub fn timeout_seconds(self) -> u64 {
        at(self.entry, "/timeoutSeconds").as_u64().unwrap_or(HOOK_TIMEOUT_SECONDS.into())
    }

    /// The Service that it calls. `None` for a URL outside the cluster.
    pub fn service(self) -> Option<ServiceName> {
        ServiceName::called_by(at(self.entry, "/clientConfig")).0
    }

    /// The same, but not for a URL that only looks like a Service's name, which DNS may lead anywhere.
    pub fn called_service(self) -> Option<ServiceName> {
        self.service().filter(|_| text(self.entry, "/clientConfig/url").is_empty())
    }

    /// As the apiserver sends it, with no slash at the end.
    pub fn path(self) -> String {
        format!("/{}", ServiceName::called_by(at(self.entry, "/clientConfig")).1)
    }

    /// Empty if there is none yet, or if it is not base64.
    pub fn ca_bundle(self) -> Vec<u8> {
        bytes(self.entry, "/clientConfig/caBundle")
    }

    /// Whether it is rendered, with a `caBundle` that a controller will replace.
    pub fn awaits_ca_bundle(self) -> bool {
        !self.configuration.has_uid() && CA_INJECTION.iter().any(|key| self.configuration.annotation(key).is_some())
    }

    /// What these hooks trust their Services by, each bundle once.
    pub fn ca_bundles(hooks: impl Iterator<Item = Self>) -> Vec<CaBundle> {
        let with_host = |hook: Self| Some((hook.ca_bundle(), hook.service()?.host()));
        let distinct: BTreeSet<_> = hooks.filter_map(with_host).collect();
        distinct.into_iter().filter_map(|(pem, host)| CaBundle::new(&pem, host)).collect()
    }

    pub fn namespace_selector(self) -> Selector {
        Selector::from_value(at(self.entry, "/namespaceSelector"), Selector::read)
    }

    pub fn object_selector(self) -> Selector {
        Selector::from_value(at(self.entry, "/objectSelector"), Selector::read)
    }

    pub fn has_conditions(self) -> bool {
        list(self.entry, "/matchConditions").len() > 0
    }

    /// The resources that its rules name, in the versions that are served. The version `*` is taken for `v1`.
    pub fn resources(self) -> Vec<Resource<'v>> {
        let mut found = Vec::new();
        for rule in list(self.entry, "/rules") {
            for group in texts(rule, "/apiGroups") {
                let versions = texts(rule, "/apiVersions").map(|version| if version == "*" { "v1" } else { version });
                for version in versions.filter(|version| is_served(group, version)) {
                    let names = texts(rule, "/resources").filter(|name| !name.contains('*'));
                    found.extend(names.map(|name| Resource { group, version, name }));
                }
            }
        }
        found
    }

    /// The resources in its rules as they are written, wildcards included, less any subresource.
    pub fn resource_names(self) -> impl Iterator<Item = &'v str> {
        list(self.entry, "/rules").flat_map(|rule| texts(rule, "/resources")).filter_map(|name| name.split('/').next())
    }

    pub fn has_rule_for(self, resource: Resource<'_>, operation: &str, is_namespaced: bool) -> bool {
        has_rule_for(self.entry, resource, operation, is_namespaced)
    }

    pub fn matches_only_custom_resources(self) -> bool {
        let mut groups = list(self.entry, "/rules").flat_map(|rule| texts(rule, "/apiGroups"));
        self.has_rules() && groups.all(|group| group != "*" && !Table::embedded().has_group(group))
    }

    /// With no rules, a hook matches nothing until its controller fills them in, and often its path too.
    pub fn has_rules(self) -> bool {
        list(self.entry, "/rules").len() > 0
    }
}

impl<'v> Definition<'v> {
    pub fn group(self) -> &'v str {
        text(self.0, "/spec/group")
    }

    /// The kind that it defines.
    pub fn kind(self) -> &'v str {
        text(self.0, "/spec/names/kind")
    }

    pub fn plural(self) -> &'v str {
        text(self.0, "/spec/names/plural")
    }

    pub fn is_namespaced(self) -> bool {
        at(self.0, "/spec/scope") != "Cluster"
    }

    /// Its conversion webhook. `None` also if that is never called, because all objects are served and stored in one
    /// version.
    fn conversion_webhook(self) -> Option<&'v Value> {
        let in_use =
            list(self.0, "/spec/versions").filter(|it| at(it, "/served") != false || at(it, "/storage") == true);
        let mut names = in_use.map(|version| text(version, "/name")).chain(texts(self.0, "/status/storedVersions"));
        let converts = names.next().is_some_and(|first| names.any(|name| name != first));
        (converts && at(self.0, "/spec/conversion/strategy") == "Webhook")
            .then(|| at(self.0, "/spec/conversion/webhook"))
    }
}
