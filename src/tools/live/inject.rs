//! Reads what `inject` plans from.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use kube::api::ListParams;
use serde_json::Value;

use super::api::Resource;
use super::reader::{Need, Reader, advisory, optional};
use super::webhooks::{
    CLUSTER_POLICIES, CONFIGURATIONS, NETWORK_POLICIES, Namespace, PLUGIN_POLICIES, by_namespace, in_each, keep_hooks,
    read_policies,
};
use crate::policy::yaml::Document;
use crate::sidecar::config::ServiceName;
use crate::tools::inject::{FEATURE_FLAGS, Form, Options, Source, policy_api_version};
use crate::tools::manifest::value::{list, text};
use crate::tools::manifest::{FARGATE_LABEL, Hook, Kind, Object, Workload, service_account};

const RBAC: &str = "rbac.authorization.k8s.io";
/// A mesh's own ways to say who may connect.
const MESH_POLICIES: [(Resource, Need); 3] = [
    optional("security.istio.io", "authorizationpolicies"),
    optional("security.istio.io", "peerauthentications"),
    optional("policy.linkerd.io", "servers"),
];

/// `only` is the one namespace to look in, if there is one.
pub(super) async fn read(reader: &Reader<'_>, only: Option<&str>, options: &Options) -> Result<Source, String> {
    let (kube_minor, is_policy) = (reader.api.minor_version, options.form == Form::AdmissionPolicy);
    // A new policy replaces the old one, whose options would be lost if that could not be read.
    let need = if is_policy || options.covered_only { Need::Required } else { Need::Advisory };
    let policies = read_policies(reader, need).await?;
    let mut configurations = reader.list_all(&CONFIGURATIONS, "", |_| true).await?;
    let namespaces = services_to_follow(&configurations, options, &policies, only, reader.api.default_namespace());
    let read_one = async |namespace: Namespace<'_>| read_namespace(reader, &namespace).await;
    let mut objects = in_each(reader, &options.names(), &namespaces, &configurations, read_one).await?.concat();
    if only.is_some() || !options.services.is_empty() {
        let services = objects.iter().map(Object).filter(|object| object.kind() == Some(Kind::Service));
        let services: HashSet<_> = services.map(|service| (service.namespace(), service.name())).collect();
        let is_read = |hook: Hook<'_>| hook.service().is_some_and(|it| services.contains(&(&*it.namespace, &*it.name)));
        configurations.retain(|it| Hook::all_in(Object(it)).any(is_read));
        configurations.iter_mut().for_each(|it| keep_hooks(it, is_read));
    }
    objects.extend([configurations, policies, reader.list_all(&CLUSTER_POLICIES, "", |_| true).await?].concat());
    let is_for_them = |(namespace, _): (&str, &str)| namespace.is_empty() || namespaces.contains_key(namespace);
    let binds_them = |binding: &Value| list(binding, "/subjects").filter_map(service_account).any(is_for_them);
    objects.extend(reader.list_all(&[advisory(RBAC, "clusterrolebindings")], "", binds_them).await?);
    let bound: HashSet<_> = objects.iter().map(|it| text(it, "/roleRef/name").to_owned()).collect();
    objects
        .extend(reader.list_all(&[advisory(RBAC, "clusterroles")], "", |it| bound.contains(Object(it).name())).await?);

    let (version, unread) = (policy_api_version(options.kube_minor.or(kube_minor)), reader.lacking(Need::Advisory));
    let mut warnings = Vec::from_iter((!unread.is_empty()).then(|| {
        format!(
            "the report may miss a role that lets a webhook write NetworkPolicies, pods on Fargate, or an admission policy \
             of failopen's, since you may not {}",
            unread.join(", or ")
        )
    }));
    if is_policy && !reader.api.serves(version, "mutatingadmissionpolicies").await? {
        warnings.push(format!(
            "this cluster has no MutatingAdmissionPolicy in {version}, and will refuse the output. Before Kubernetes 1.36, \
             its apiserver needs {FEATURE_FLAGS}"
        ));
    }
    let documents = objects.into_iter().map(Document::of).collect();
    Ok(Source { text: String::new(), documents, kube_minor, unknowns: reader.unknowns(), warnings })
}

async fn read_namespace(reader: &Reader<'_>, namespace: &Namespace<'_>) -> Result<Vec<Value>, String> {
    let (name, backends) = (namespace.name, namespace.read_backends().await?);
    let workloads = backends.iter().filter(|it| Object(it).kind() == Some(Kind::Workload));
    let accounts: Vec<_> = workloads.map(|it| Workload(it).pod().service_account()).collect();
    let policies = [&[NETWORK_POLICIES][..], &PLUGIN_POLICIES, &MESH_POLICIES].concat();
    let policies = reader.list_all(&policies, name, |it| namespace.is_made_for_ours(it) != Some(false)).await?;
    let accounts =
        reader.list_all(&[optional("", "serviceaccounts")], name, |it| accounts.contains(&Object(it).name())).await?;
    let roles = reader.list_all(&[advisory(RBAC, "rolebindings"), advisory(RBAC, "roles")], name, |_| true).await?;
    let on_fargate =
        reader.list(advisory("", "pods"), name, ListParams::default().labels(FARGATE_LABEL), |_| true).await?;
    Ok([backends, policies, accounts, roles, on_fargate].into_iter().flatten().collect())
}

/// Their names, by namespace.
fn services_to_follow(
    configurations: &[Value],
    options: &Options,
    policies: &[Value],
    only: Option<&str>,
    default_namespace: &str,
) -> BTreeMap<String, BTreeSet<String>> {
    // An earlier run may have covered a validating webhook, which `--covered-only` and a policy's record then bring along.
    let has_policy =
        |namespace: &str| policies.iter().any(|it| Object(it).derived_from().is_some_and(|[own, _]| own == namespace));
    let followed = |hook: Hook<'_>| {
        hook.service().filter(|it| hook.is_mutating() || options.covered_only || has_policy(&it.namespace))
    };
    let mut services: Vec<_> =
        Hook::all_in_each(configurations).filter(|_| options.services.is_empty()).filter_map(followed).collect();
    services.retain(|service| only.is_none_or(|only| only == service.namespace));
    for given in &options.services {
        let called = Hook::all_in_each(configurations).filter_map(Hook::service).filter(|it| it.name == given.name);
        let namespaces = match Some(&*given.namespace).filter(|it| !it.is_empty()).or(only) {
            Some(namespace) => vec![namespace.to_owned()],
            None if called.clone().next().is_some() => called.map(|it| it.namespace).collect(),
            None => vec![default_namespace.to_owned()],
        };
        services.extend(namespaces.into_iter().map(|namespace| ServiceName { namespace, ..given.clone() }));
    }
    by_namespace(services.into_iter())
}
