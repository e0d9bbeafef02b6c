//! Follows the hooks to their Services, workloads and Secrets. No other namespace is read.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use kube::api::ListParams;
use serde_json::Value;

use super::api::Resource;
use super::reader::{Need, Reader, optional, required};
use crate::sidecar::config::ServiceName;
use crate::sidecar::tls::CaBundle;
use crate::tools::inject::{generated_for, own_selector, policy_api_version};
use crate::tools::manifest::value::set_metadata;
use crate::tools::manifest::{Hook, Object, Secret, Service, Workload};
use crate::verdict::Selector;
use crate::verdict::names::is_dns_label;

const NAMESPACES_AT_ONCE: usize = 8;
/// The text of a page is held whole, and each Secret in it may have a mebibyte.
const SECRETS_PER_PAGE: u32 = 100;

pub(super) const CONFIGURATIONS: [(Resource, Need); 2] = [
    required("admissionregistration.k8s.io", "mutatingwebhookconfigurations"),
    required("admissionregistration.k8s.io", "validatingwebhookconfigurations"),
];
pub(super) const SERVICES: (Resource, Need) = required("", "services");
/// Who may connect to a pod: by Kubernetes' own policies, and by a network plugin's in a namespace and in the cluster.
pub(super) const NETWORK_POLICIES: (Resource, Need) = required("networking.k8s.io", "networkpolicies");
pub(super) const PLUGIN_POLICIES: [(Resource, Need); 2] =
    [optional("cilium.io", "ciliumnetworkpolicies"), optional("crd.projectcalico.org", "networkpolicies")];
pub(super) const CLUSTER_POLICIES: [(Resource, Need); 2] = [
    optional("cilium.io", "ciliumclusterwidenetworkpolicies"),
    optional("crd.projectcalico.org", "globalnetworkpolicies"),
];
const WORKLOADS: [(Resource, Need); 3] =
    [required("apps", "deployments"), required("apps", "statefulsets"), required("apps", "daemonsets")];
/// These hold no serving certificate, so the apiserver is asked not to send them.
const OTHER_SECRETS: &str = "type!=helm.sh/release.v1,type!=kubernetes.io/service-account-token,\
                             type!=kubernetes.io/dockerconfigjson,type!=kubernetes.io/dockercfg";

/// One namespace that hooks lead to.
pub(super) struct Namespace<'n> {
    reader: &'n Reader<'n>,
    /// The workloads and Secrets that the command line names, which are kept wherever they are met.
    names: &'n [&'n str],
    pub name: &'n str,
    /// The names of the Services to follow.
    services: &'n BTreeSet<String>,
    configurations: &'n [Value],
}

/// Our own admission policies. RBAC refuses before the apiserver says that it has no such resource, so that is asked first.
pub(super) async fn read_policies(reader: &Reader<'_>, need: Need) -> Result<Vec<Value>, String> {
    let resource =
        Resource { group: policy_api_version(reader.api.minor_version), plural: "mutatingadmissionpolicies" };
    if !reader.api.serves(resource.group, resource.plural).await? {
        return Ok(Vec::new());
    }
    reader.list((resource, need), "", ListParams::default().labels(&own_selector()), |_| true).await
}

/// Reads several namespaces at once. `namespaces` has the names of the Services to follow in each.
pub(super) async fn in_each<T>(
    reader: &Reader<'_>,
    names: &[&str],
    namespaces: &BTreeMap<String, BTreeSet<String>>,
    configurations: &[Value],
    read_one: impl AsyncFn(Namespace<'_>) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let reads = stream::iter(namespaces)
        .map(|(name, services)| read_one(Namespace { reader, names, name, services, configurations }));
    reads.buffered(NAMESPACES_AT_ONCE).try_collect().await
}

pub(super) fn by_namespace(services: impl Iterator<Item = ServiceName>) -> BTreeMap<String, BTreeSet<String>> {
    let mut by_namespace = BTreeMap::<_, BTreeSet<_>>::new();
    // The apiserver does not check a hook's namespace, and this one goes into a URL.
    for ServiceName { namespace, name, .. } in services.filter(|it| is_dns_label(&it.namespace)) {
        by_namespace.entry(namespace).or_default().insert(name);
    }
    by_namespace
}

impl Namespace<'_> {
    /// The Services, their workloads, and the Secrets that may hold their certificates.
    pub async fn read_backends(&self) -> Result<Vec<Value>, String> {
        let mut services = self.reader.list_all(&[SERVICES], self.name, |_| true).await?;
        let is_followed =
            |service: &Value| self.is_made_for_ours(service).unwrap_or(self.services.contains(Object(service).name()));
        let followed: Vec<_> = services.iter().filter(|it| is_followed(it)).map(Service).collect();
        let (workloads, pods) = self.workloads(&followed).await?;
        // A port that two Services share gets one sidecar, which must know the hooks of both.
        let leads_there = |it: &Value| {
            Service(it).selector().is_some_and(|it| workloads.iter().any(|workload| selects(&it, workload)))
        };
        services.retain(|service| is_followed(service) || leads_there(service));
        let secrets = self.secrets(&workloads).await?;
        Ok([services, workloads, pods, secrets].into_iter().flatten().collect())
    }

    /// For an object that `--standalone` made, whether its Service is one that we follow.
    pub fn is_made_for_ours(&self, object: &Value) -> Option<bool> {
        generated_for(Object(object)).map(|service| self.services.contains(&service))
    }

    /// Where a Service selects no template, its pods may label themselves, and are read to find whose they are.
    async fn workloads(&self, services: &[Service<'_>]) -> Result<(Vec<Value>, Vec<Value>), String> {
        let selectors: Vec<_> = services.iter().filter_map(|service| service.selector()).collect();
        let is_selected = |workload: &Value| {
            selectors.iter().any(|selector| selects(selector, workload))
                || self.names.contains(&Object(workload).name())
                || self.is_made_for_ours(workload) == Some(true)
        };
        let mut workloads = self.reader.list_all(&WORKLOADS, self.name, is_selected).await?;
        let mut pods = Vec::new();
        for selector in selectors.iter().filter(|selector| !workloads.iter().any(|it| selects(selector, it))) {
            let labelled = ListParams::default().labels(&selector.to_string());
            pods.extend(self.reader.list(optional("", "pods"), self.name, labelled, |_| true).await?);
        }
        if !pods.is_empty() {
            let is_owner = |it: &Value| !is_selected(it) && pods.iter().any(|pod| Workload(it).runs(Object(pod)));
            workloads.extend(self.reader.list_all(&WORKLOADS, self.name, is_owner).await?);
        }
        Ok((workloads, pods))
    }

    /// Those that a hook's `caBundle` trusts, and those that a workload or the command line speaks of.
    async fn secrets(&self, workloads: &[Value]) -> Result<Vec<Value>, String> {
        let is_here = |hook: &Hook<'_>| hook.service().is_some_and(|service| service.namespace == self.name);
        let bundles = Hook::ca_bundles(Hook::all_in_each(self.configurations).filter(is_here));
        let mentions: String = workloads.iter().map(|workload| Workload(workload).pod().0.to_string()).collect();
        let keep = |secret: &Value| {
            let (name, chains) = (Object(secret).name(), Secret(secret).certificates());
            let is_trusted =
                |bundle: &CaBundle| bundle.accepted_since(&chains).is_some() || bundle.has_signer_in(&chains);
            mentions.contains(name) || self.names.contains(&name) || bundles.iter().any(is_trusted)
        };
        let selectors = ListParams::default().fields(OTHER_SECRETS).limit(SECRETS_PER_PAGE);
        let mut secrets = self.reader.list(optional("", "secrets"), self.name, selectors, keep).await?;
        // An object with a record of ours is written out, and a Secret must never be.
        secrets.iter_mut().for_each(|secret| set_metadata(secret, "annotations", Value::Null));
        Ok(secrets)
    }
}

fn selects(selector: &Selector, workload: &Value) -> bool {
    selector.matches(|key| Workload(workload).pod_label(key))
}

pub(super) fn keep_hooks(configuration: &mut Value, is_kept: impl Fn(Hook<'_>) -> bool) {
    let are_kept: Vec<_> = Hook::all_in(Object(configuration)).map(is_kept).collect();
    if let Some(Value::Array(hooks)) = configuration.get_mut("webhooks") {
        let mut are_kept = are_kept.into_iter();
        hooks.retain(|_| are_kept.next() == Some(true));
    }
}
