//! A pod's volumes, and a container's mounts of them.

use serde_json::Value;

use super::value::{at, list, text, views};

/// The kubelet writes these from objects in the cluster, so any pod can have the same.
const KUBELET_SOURCES: [&str; 3] = ["secret", "projected", "configMap"];

views! {
    Volume;
    /// A Secret in a volume, alone or projected.
    SecretSource;
    Mount;
}

impl<'v> Volume<'v> {
    pub fn name(self) -> &'v str {
        text(self.0, "/name")
    }

    /// Whether it has a source of this sort, such as `hostPath`.
    pub fn is(self, sort: &str) -> bool {
        self.0.get(sort).is_some()
    }

    /// The permission bits of the volume's files, which are known only if the kubelet writes them.
    pub fn default_mode(self) -> Option<u64> {
        let source = KUBELET_SOURCES.into_iter().find_map(|sort| self.0.get(sort))?;
        Some(at(source, "/defaultMode").as_u64().unwrap_or(0o644))
    }

    /// The name of its Secret or its ConfigMap. Empty if it has neither.
    pub fn source_name(self) -> &'v str {
        self.secrets().next().map_or(text(self.0, "/configMap/name"), SecretSource::name)
    }

    pub fn secrets(self) -> impl Iterator<Item = SecretSource<'v>> {
        let holders = [self.0].into_iter().chain(list(self.0, "/projected/sources"));
        holders.filter_map(|holder| holder.get("secret")).map(SecretSource)
    }
}

impl<'v> SecretSource<'v> {
    pub fn name(self) -> &'v str {
        self.0.get("secretName").or(self.0.get("name")).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn is_optional(self) -> bool {
        at(self.0, "/optional") == true
    }

    /// The path and the mode of each file, if only some keys are chosen.
    pub fn items(self) -> impl Iterator<Item = (&'v str, Option<u64>)> {
        list(self.0, "/items").map(|item| (text(item, "/path"), at(item, "/mode").as_u64()))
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
