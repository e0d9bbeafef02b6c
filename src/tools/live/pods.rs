//! Reads the running pods with their owners, and has the apiserver dry-run a pod for each template.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use kube::api::ListParams;
use serde_json::Value;

use super::api::Resource;
use super::reader::{Need, Reader, advisory, optional};
use crate::tools::manifest::{Hook, Manifests, PODS, SERVICE_LABEL};
use crate::tools::missed::{Groups, Missed, Owners, Plugins, PodHooks, compare};
use crate::verdict::names::{is_dns_label, is_dns_subdomain};

/// Takes a line that says how far the reading has got.
pub(super) type Progress<'p> = &'p dyn Fn(std::fmt::Arguments<'_>);

/// Each dry run calls every webhook that a real pod would.
const DRY_RUNS_AT_ONCE: usize = 8;

pub(super) const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";
const CONFIGURATIONS: (Resource, Need) = optional("admissionregistration.k8s.io", "mutatingwebhookconfigurations");

const OWNERS: [(Resource, Need); 6] = [
    optional("apps", "deployments"),
    optional("apps", "replicasets"),
    optional("apps", "statefulsets"),
    optional("apps", "daemonsets"),
    optional("apps", "controllerrevisions"),
    optional("batch", "jobs"),
];

/// What the apiserver's own plugins go by, whether it is namespaced, and the fields of a pod that it sets.
const FOR_PLUGINS: [((Resource, Need), bool, &[&str]); 4] = [
    (advisory("", "serviceaccounts"), true, &["imagePullSecrets"]),
    (advisory("", "limitranges"), true, &["resources"]),
    (advisory("scheduling.k8s.io", "priorityclasses"), false, &["priorityClassName"]),
    (advisory("node.k8s.io", "runtimeclasses"), false, &["nodeSelector", "tolerations"]),
];

/// All that is needed to check pods, but for the pods and the hooks, which are read afresh for each check.
pub(super) struct PodChecker<'a> {
    pub reader: Reader<'a>,
    pub owners: Owners,
    /// Empty for all of them.
    namespace: &'a str,
    namespaces: Vec<Value>,
    plugins: Plugins,
    /// What tells a command which cluster this is.
    flags: &'a [String],
}

impl<'a> PodChecker<'a> {
    pub async fn read(
        reader: Reader<'a>,
        namespace: &'a str,
        flags: &'a [String],
        progress: Progress<'_>,
    ) -> Result<Self, String> {
        let (mut owners, mut plugins) = (Owners::default(), Plugins::default());
        let namespaces = read_namespaces(&reader, namespace).await?;
        namespaces.iter().for_each(|it| plugins.add(it));
        for resource in OWNERS {
            progress(format_args!("Reading {}", resource.0.plural));
            reader.for_each(resource, namespace, ListParams::default(), |owner| owners.add(&owner)).await?;
        }
        for (resource, is_namespaced, fields) in FOR_PLUGINS {
            let within = if is_namespaced { namespace } else { "" };
            if !reader.for_each(resource, within, ListParams::default(), |it| plugins.add(&it)).await? {
                plugins.lacks(resource.0.plural, fields);
            }
        }
        Ok(Self { reader, owners, namespace, namespaces, plugins, flags })
    }

    pub async fn read_pods(&self, progress: Progress<'_>) -> Result<Groups, String> {
        let (mut groups, mut count) = (Groups::default(), 0);
        let take = |pod| {
            groups.add(&self.owners, &pod);
            count += 1;
            progress(format_args!("Reading pods: {count}"));
        };
        let unfinished = ListParams::default().fields(UNFINISHED);
        self.reader.for_each(optional("", "pods"), self.namespace, unfinished, take).await?;
        Ok(groups)
    }

    pub async fn check(&self, groups: Groups, progress: Progress<'_>) -> Result<Missed, String> {
        let (Self { reader, namespaces, plugins, flags, .. }, groups) = (self, groups.into_vec());
        let (configurations, services, slices) = read_hooks(reader).await?;
        let manifests = Manifests::read([namespaces, &configurations, &services].into_iter().flatten());
        let hooks = PodHooks::new(&manifests, reader.could_list(CONFIGURATIONS.0, ""));

        let (total, before) = (groups.len(), reader.api.call_counts().await);
        let dry_run = async |namespace: &str, pod: &Value| reader.api.dry_run(namespace, pod).await;
        let runs = stream::iter(groups).map(|group| compare(group, &hooks, plugins, dry_run));
        let shown = runs.buffer_unordered(DRY_RUNS_AT_ONCE).enumerate().map(|(done, comparison)| {
            progress(format_args!("Dry runs: {} of {total}", done + 1));
            comparison
        });
        let comparisons = shown.collect().await;
        let counts = match before {
            Ok(before) => reader.api.call_counts().await.map(|after| [before, after]),
            Err(error) => Err(error),
        };

        let mut unread = reader.unknowns();
        unread.extend(counts.as_ref().err().map(|error| format!("a webhook may have failed unnoticed: {error}")));
        let problems = hooks.problems(slices.as_deref(), counts.as_ref().ok());
        Ok(Missed::new(comparisons, &hooks, &problems, unread, flags))
    }
}

/// A misspelt namespace has no pods, which must not read as "nothing missed".
async fn read_namespaces(reader: &Reader<'_>, only: &str) -> Result<Vec<Value>, String> {
    let (resource, named) = (optional("", "namespaces"), (!only.is_empty()).then(|| format!("metadata.name={only}")));
    let found =
        reader.list(resource, "", ListParams { field_selector: named, ..ListParams::default() }, |_| true).await?;
    let is_absent = found.is_empty() && reader.could_list(resource.0, "");
    if is_absent { Err(format!("the cluster has no namespace {only}")) } else { Ok(found) }
}

/// The mutating configurations; and for their hooks on new pods, the Services, and the EndpointSlices if all may be read.
async fn read_hooks(reader: &Reader<'_>) -> Result<(Vec<Value>, Vec<Value>, Option<Vec<Value>>), String> {
    let configurations = reader.list_all(&[CONFIGURATIONS], "", |_| true).await?;
    let hooks = Hook::all_in_each(&configurations);
    let called = hooks.filter(|hook| hook.has_rule_for(PODS, "CREATE", true)).filter_map(Hook::called_service);
    // The apiserver does not check these names, and they go into a URL.
    let called = called.filter(|it| is_dns_label(&it.namespace) && is_dns_subdomain(&it.name));
    let (mut services, mut slices, mut is_read) = (Vec::new(), Vec::new(), true);
    for (namespace, name) in called.map(|it| (it.namespace, it.name)).collect::<BTreeSet<_>>() {
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        is_read &= reader.for_each(optional("", "services"), &namespace, named, |it| services.push(it)).await?;
        let labelled = ListParams::default().labels(&format!("{SERVICE_LABEL}={name}"));
        let resource = optional("discovery.k8s.io", "endpointslices");
        is_read &= reader.for_each(resource, &namespace, labelled, |it| slices.push(it)).await?;
    }
    Ok((configurations, services, is_read.then_some(slices)))
}
