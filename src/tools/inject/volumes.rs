//! The volumes that failopen has beside its certificate, and the settings that name them.

use serde_json::{Value, json};

use super::options::Options;
use super::report::Notes;
use crate::sidecar::config::TOKEN_FOLDER;
use crate::sidecar::telemetry::captures;
use crate::tools::manifest::value::set;

const RULES_FOLDER: &str = "/etc/failopen/rules";
const CAPTURE_FOLDER: &str = "/var/lib/failopen/captures";

/// A volume, and its mount.
pub(super) type Mounted = (Value, Value);

pub(super) fn settings(options: &Options) -> impl Iterator<Item = (&'static str, String)> {
    let rules = options.rules_config_map.as_ref().map(|_| ("RULES_FILE", format!("{RULES_FOLDER}/rules.yaml")));
    rules.into_iter().chain(options.capture.then(|| ("CAPTURE_DIR", CAPTURE_FOLDER.to_owned())))
}

/// `sidecar` is the container's name. Each has captures of its own.
pub(super) fn asked_for(options: &Options, sidecar: &str, notes: &mut Notes) -> Vec<Mounted> {
    let mut volumes = Vec::new();
    if let Some(name) = &options.rules_config_map {
        notes.add(
            "",
            format!("the key rules.yaml of the ConfigMap {name} can open any hook here: guard it as you do the hooks"),
        );
        volumes.push(mounted(
            "failopen-rules",
            "configMap",
            json!({"name": name, "optional": true}),
            RULES_FOLDER,
            true,
        ));
    }
    if options.capture {
        notes.add("", "captures hold the values of objects, which whoever may exec into the pod can read");
        // A pod that passes the limit is evicted, so leave room.
        let source = json!({"sizeLimit": format!("{}Mi", (2 * captures::MAX_STORED) >> 20)});
        volumes.push(mounted(&format!("{sidecar}-captures"), "emptyDir", source, CAPTURE_FOLDER, false));
    }
    volumes
}

/// An empty volume keeps the token out. A projected one brings it in where the pod has none.
pub(super) fn token(is_needed: bool, is_automounted: bool) -> Option<Mounted> {
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "kube-root-ca.crt"}}]);
    match (is_needed, is_automounted) {
        (true, false) => Some(mounted("failopen-token", "projected", json!({"sources": sources}), TOKEN_FOLDER, true)),
        (false, true) => {
            Some(mounted("failopen-no-token", "emptyDir", json!({"medium": "Memory"}), TOKEN_FOLDER, true))
        }
        _ => None,
    }
}

fn mounted(name: &str, sort: &str, source: Value, folder: &str, is_read_only: bool) -> Mounted {
    let mut mount = json!({"name": name, "mountPath": folder});
    set(&mut mount, "readOnly", is_read_only.then_some(true));
    (json!({"name": name, sort: source}), mount)
}
