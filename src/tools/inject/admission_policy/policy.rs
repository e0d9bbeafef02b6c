//! A MutatingAdmissionPolicy with its binding.

use serde_json::{Value, json};

use crate::tools::manifest::value::set;

/// The first minor version of Kubernetes with MutatingAdmissionPolicy in beta, and the first with it in `v1`.
pub(super) const BETA: u32 = 34;
pub(super) const STABLE: u32 = 36;

pub(super) struct Policy {
    pub name: String,
    pub namespace: String,
    pub scope: Scope,
    /// Names and expressions.
    pub variables: Vec<(String, String)>,
    /// Each gives a JSON patch, and sees the object as the one before it left it.
    pub mutations: Vec<String>,
}

pub(super) enum Scope {
    /// New pods with these labels.
    Pods(Value),
    /// Every write to the Service of this name.
    Service(String),
}

/// With no version given, this is the stable one.
pub(crate) fn api_version(kube_minor: Option<u32>) -> &'static str {
    match kube_minor {
        Some(..STABLE) => "admissionregistration.k8s.io/v1beta1",
        _ => "admissionregistration.k8s.io/v1",
    }
}

impl Policy {
    pub fn service(&self) -> Option<&str> {
        let Scope::Service(name) = &self.scope else { return None };
        Some(name)
    }

    pub fn objects(&self, api_version: &str) -> [Value; 2] {
        // A list with a default left out would differ from the stored one, and so count as drift on every apply.
        let mut rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "scope": "Namespaced"});
        let mut matching =
            json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.namespace}}});
        match &self.scope {
            Scope::Pods(labels) => {
                set(&mut rule, "operations", json!(["CREATE"]));
                set(&mut rule, "resources", json!(["pods"]));
                set(&mut matching, "objectSelector", json!({"matchLabels": labels}));
            }
            Scope::Service(name) => {
                set(&mut rule, "operations", json!(["CREATE", "UPDATE"]));
                set(&mut rule, "resources", json!(["services"]));
                set(&mut rule, "resourceNames", json!([name]));
            }
        }
        set(&mut matching, "resourceRules", json!([rule]));
        // A final line break has YAML show an expression as a block of lines.
        let block = |text: &String| if text.contains('\n') { format!("{text}\n") } else { text.clone() };
        let variable = |(name, text): &(String, String)| json!({"name": name, "expression": block(text)});
        let mutation = |text| json!({"patchType": "JSONPatch", "jsonPatch": {"expression": block(text)}});
        let spec = json!({
            "failurePolicy": "Ignore",
            "reinvocationPolicy": "Never",
            "matchConstraints": matching,
            "variables": Value::from_iter(self.variables.iter().map(variable)),
            "mutations": Value::from_iter(self.mutations.iter().map(mutation)),
        });
        let metadata = json!({"name": self.name, "labels": {"app.kubernetes.io/name": "failopen"}});
        [("MutatingAdmissionPolicy", spec), ("MutatingAdmissionPolicyBinding", json!({"policyName": self.name}))]
            .map(|(kind, spec)| json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}))
    }
}

/// Dots part the names, since a namespace cannot have one.
pub(super) fn name(namespace: &str, kind: &str, object: &str) -> String {
    format!("failopen.{namespace}.{}.{object}", kind.to_lowercase())
}
