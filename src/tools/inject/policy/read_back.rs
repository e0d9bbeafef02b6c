//! The options of an admission policy that is already there: from its record, or else from what it adds to a pod.

use serde_json::Value;

use super::cel::appended;
use crate::sidecar::config::table::PREFIX;
use crate::sidecar::config::values::{Listen, Origin};
use crate::tools::inject::certificate::{CA_FOLDER, LEAF_FOLDER};
use crate::tools::inject::container::{CAPTURE_FOLDER, DEFAULT_REQUESTS, RULES_FOLDER, memory_limit};
use crate::tools::inject::earlier::Earlier;
use crate::tools::inject::options::{Amounts, StoredOptions, TlsSecret};
use crate::tools::inject::record::{Moved, Record, Secrets, Sidecar};
use crate::tools::inject::settings;
use crate::tools::manifest::value::{at, list, text};
use crate::tools::manifest::{Container, Id, Kind, Pod, Topology, Volume};

/// The settings that `inject` chooses come first in a container, in this order. The operator's follow.
const CHOSEN: &str = "UPSTREAM TLS_DIR TLS_CERT TLS_KEY TLS_CA_DIR LISTEN_ADDR ADMIN_ADDR STATUS SHUTDOWN_DELAY \
                      SHUTDOWN_TIMEOUT SHUTDOWN_AFTER KUBECONFIG SERVICE RULES_FILE CAPTURE_DIR";

/// Gives each workload that has a policy, and no record of its own, the policy's.
pub(in crate::tools::inject) fn read_options(topology: &Topology<'_>, earlier: &mut Earlier) {
    for workload in topology.within("", Kind::Workload) {
        let Some(policy) = topology.policy_for(workload).filter(|_| !earlier.records.contains_key(&workload)) else {
            continue;
        };
        let record = Record::read(topology.object(policy))
            .ok()
            .and_then(|it| it.or_else(|| read_back(topology, policy, workload)));
        match record {
            Some(record) => _ = earlier.records.insert(workload, Record { policy: Some(policy), ..record }),
            None => _ = earlier.unreadable_policies.insert(workload, policy),
        }
    }
}

/// For a policy from before the record. `None` if it is not as `inject` wrote those.
fn read_back(topology: &Topology<'_>, policy: Id, workload: Id) -> Option<Record> {
    let expression = text(list(topology.object(policy).0, "/spec/mutations").next()?, "/jsonPatch/expression");
    let lists = ["containers", "initContainers", "volumes", "imagePullSecrets"];
    let added: Value =
        lists.into_iter().map(|it| Some((it, appended(expression, &format!("/spec/{it}"))?))).collect::<Option<_>>()?;
    let (pod, mut record) = (Pod(&added), Record::default());
    for failopen in pod.containers() {
        let port = |name| Some(Listen::parse(failopen.failopen_setting(name)?).ok()?.port);
        let (listen, upstream) =
            (port("LISTEN_ADDR")?, Origin::parse(failopen.failopen_setting("UPSTREAM")?).ok()?.port);
        // failopen has taken the webhook's port if that is what the chart's Service leads to.
        let moved = (!topology.service_ports_to(workload, listen).is_empty())
            .then(|| Moved { to: upstream, ..Moved::default() });
        let mut sidecar = Sidecar {
            name: failopen.name().to_owned(),
            port: if moved.is_some() { listen } else { upstream },
            listen,
            admin: port("ADMIN_ADDR")?,
            moved,
            secrets: secrets(pod, failopen),
            ..Sidecar::default()
        };
        sidecar.paths =
            settings::paths(&topology.hooks_on(&topology.service_ports_to(workload, sidecar.port)), false, None);
        let has_cpu_limit = topology.workload(workload).pod().containers().any(Container::has_cpu_limit);
        record.options = record.options.or(Some(options(pod, failopen, &sidecar, has_cpu_limit)?));
        record.sidecars.push(sidecar);
    }
    record.has_unnamed_role = record.options.as_ref()?.uses_cluster();
    Some(record)
}

/// The volume of ours that failopen mounts at this folder.
fn volume_at<'v>(added: Pod<'v>, failopen: Container<'v>, folder: &str) -> Option<Volume<'v>> {
    added.volume(failopen.mounts().find(|mount| mount.path() == folder)?.name())
}

fn secrets(added: Pod<'_>, failopen: Container<'_>) -> Secrets {
    let name = |folder| Some(volume_at(added, failopen, folder)?.source_name().to_owned());
    Secrets { tls_secret: name(LEAF_FOLDER).map(|name| TlsSecret { name, keys: None }), ca_secret: name(CA_FOLDER) }
}

/// How many of a container's settings `inject` chose. The operator's are sorted by name, and the first of those can look
/// like the last of ours.
fn count_chosen(all: &[(&str, &str)]) -> usize {
    let mut order = CHOSEN.split(' ');
    let count = all.iter().take_while(|(name, _)| order.any(|it| it == *name)).count();
    match all.get(count.saturating_sub(1)..=count) {
        Some([("CAPTURE_DIR", folder), _]) if *folder != CAPTURE_FOLDER => count - 1,
        Some([("KUBECONFIG", _), (next, _)]) if *next > "KUBECONFIG" => count - 1,
        _ => count,
    }
}

fn options(added: Pod<'_>, failopen: Container<'_>, sidecar: &Sidecar, has_cpu_limit: bool) -> Option<StoredOptions> {
    let all: Vec<_> =
        failopen.variables().filter_map(|(name, value)| Some((name.strip_prefix(PREFIX)?, value))).collect();
    let (chosen, given) = all.split_at(count_chosen(&all));
    let mut options = StoredOptions {
        settings: given.iter().map(|(name, value)| ((*name).to_owned(), value.replace("$$", "$"))).collect(),
        keep_port: sidecar.moved.as_ref().map(|_| String::new()),
        native: failopen.is_native_sidecar(),
        capture: volume_at(added, failopen, CAPTURE_FOLDER).is_some(),
        rules_config_map: volume_at(added, failopen, RULES_FOLDER).map(|volume| volume.source_name().to_owned()),
        pull_secrets: list(added.0, "/imagePullSecrets").map(|secret| text(secret, "/name").to_owned()).collect(),
        ..StoredOptions::default()
    };
    let mut rules: Vec<Value> =
        options.settings.remove("RULES").map_or(Ok(Vec::new()), |it| serde_json::from_str(&it)).ok()?;
    while let Some(rule) = rules.pop_if(|rule| settings::is_generated(rule, &sidecar.paths)) {
        options.mark |= at(&rule, "/mark") == true;
    }
    options.settings.extend((!rules.is_empty()).then(|| ("RULES".to_owned(), Value::from(rules).to_string())));
    options.settings.retain(|name, value| (&**name, &**value) != ("POLICY", "Inherit"));
    let value_of = |wanted: &str| chosen.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value);
    let has_token = value_of("KUBECONFIG").is_some();
    options.cluster = has_token && !options.mark && (value_of("SERVICE").is_some() || !options.uses_cluster());

    let bound = memory_limit(&options.parse_alone().ok()?);
    let limits: Vec<_> = [("memory", &*bound)].into_iter().chain(has_cpu_limit.then_some(("cpu", "1"))).collect();
    let besides = |field: &str, defaults: &[(&str, &str)]| {
        let amounts = at(failopen.0, &format!("/resources/{field}"))
            .as_object()?
            .iter()
            .map(|(name, amount)| (&**name, text(amount, "")));
        let own =
            amounts.filter(|it| !defaults.contains(it)).map(|(name, amount)| (name.to_owned(), amount.to_owned()));
        Some(Amounts(own.collect())).filter(|it| !it.0.is_empty())
    };
    (options.requests, options.limits) = (besides("requests", &DEFAULT_REQUESTS), besides("limits", &limits));
    Some(options)
}
