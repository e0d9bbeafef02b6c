//! Reads the running pods with their owners, and has the apiserver dry-run a pod for each template.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use kube::api::ListParams;
use serde_json::Value;

use super::reader::{Need, Reader, Resource, optional};
use crate::tools::manifest::{Hook, Manifests, PODS, SERVICE_LABEL};
use crate::tools::missed::{FailedCalls, FailingHooks, Groups, Missed, Owners, compare};
use crate::verdict::names::{is_dns_label, is_dns_subdomain};

/// Takes a line that says how far the reading has got.
pub(super) type Progress<'p> = &'p dyn Fn(std::fmt::Arguments<'_>);

/// Each dry run calls every webhook that a real pod would.
const DRY_RUNS_AT_ONCE: usize = 8;

const OWNERS: [(Resource, Need); 6] = [
    optional("apps", "deployments"),
    optional("apps", "replicasets"),
    optional("apps", "statefulsets"),
    optional("apps", "daemonsets"),
    optional("apps", "controllerrevisions"),
    optional("batch", "jobs"),
];

/// `namespace` is empty for all of them. `flags` tell kubectl which cluster this is.
pub(super) async fn missed(
    reader: Reader<'_>,
    namespace: &str,
    flags: &[String],
    progress: Progress<'_>,
) -> Result<Missed, String> {
    let api = reader.api;
    let namespaces = read_namespaces(&reader, namespace).await?;
    let groups = read_pods(&reader, namespace, progress).await?.into_vec();
    let (configurations, services, slices) = read_hooks(&reader).await?;

    let count_failed_calls = async || api.metrics().await.map(|text| FailedCalls::read(&text));
    let (total, before) = (groups.len(), count_failed_calls().await);
    let runs =
        stream::iter(groups).map(|group| compare(group, async |namespace, pod| api.dry_run(namespace, pod).await));
    let shown = runs.buffer_unordered(DRY_RUNS_AT_ONCE).enumerate().map(|(done, comparison)| {
        progress(format_args!("Dry runs: {} of {total}", done + 1));
        comparison
    });
    let comparisons = shown.collect().await;
    let failed = match before {
        Ok(before) => count_failed_calls().await.map(|after| after.since(&before)),
        Err(error) => Err(error),
    };

    let mut unread = reader.unknowns();
    unread.extend(failed.as_ref().err().map(|error| format!("a webhook may have failed unnoticed: {error}")));
    let manifests = Manifests::read([&namespaces, &configurations, &services].into_iter().flatten());
    let hooks = FailingHooks::find(&manifests, slices.as_deref(), &failed.unwrap_or_default());
    Ok(Missed::new(comparisons, &hooks, unread, flags))
}

/// A misspelt namespace has no pods, which must not read as "nothing missed".
async fn read_namespaces(reader: &Reader<'_>, only: &str) -> Result<Vec<Value>, String> {
    let mut found = Vec::new();
    let selectors = ListParams {
        field_selector: (!only.is_empty()).then(|| format!("metadata.name={only}")),
        ..ListParams::default()
    };
    let is_read = reader.for_each(optional("", "namespaces"), "", selectors, |it| found.push(it)).await?;
    if is_read && found.is_empty() { Err(format!("the cluster has no namespace {only}")) } else { Ok(found) }
}

async fn read_pods(reader: &Reader<'_>, namespace: &str, progress: Progress<'_>) -> Result<Groups, String> {
    let (mut owners, mut groups, mut count) = (Owners::default(), Groups::default(), 0);
    for resource in OWNERS {
        progress(format_args!("Reading {}", resource.0.plural));
        reader.for_each(resource, namespace, ListParams::default(), |owner| owners.add(&owner)).await?;
    }
    let take = |pod| {
        groups.add(&owners, &pod);
        count += 1;
        progress(format_args!("Reading pods: {count}"));
    };
    let unfinished = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    reader.for_each(optional("", "pods"), namespace, unfinished, take).await?;
    Ok(groups)
}

/// The mutating configurations; and for their hooks on new pods, the Services, and the EndpointSlices if all may be read.
async fn read_hooks(reader: &Reader<'_>) -> Result<(Vec<Value>, Vec<Value>, Option<Vec<Value>>), String> {
    let resource = optional("admissionregistration.k8s.io", "mutatingwebhookconfigurations");
    let configurations = reader.list_all(&[resource], "", |_| true).await?;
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
