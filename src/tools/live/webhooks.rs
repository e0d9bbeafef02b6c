//! Follows the hooks to their Services, workloads and Secrets. No other namespace is read.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use kube::api::ListParams;
use serde_json::Value;

use super::api::Resource;
use super::reader::{Need, Reader, optional, required};
use crate::sidecar::config::ServiceName;
use crate::sidecar::tls::CaBundle;
use crate::tools::inject::generated_for;
use crate::tools::manifest::value::set_metadata;
use crate::tools::manifest::{Kind, Object, SERVICE_LABEL, Secret, Service, Webhook, Workload};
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
const WORKLOADS: [(Resource, Need); 3] =
    [required("apps", "deployments"), required("apps", "statefulsets"), required("apps", "daemonsets")];
/// Whatever says who may connect, in a namespace and in the whole cluster.
const POLICIES: [(Resource, Need); 6] = [
    required("networking.k8s.io", "networkpolicies"),
    optional("cilium.io", "ciliumnetworkpolicies"),
    optional("crd.projectcalico.org", "networkpolicies"),
    optional("security.istio.io", "authorizationpolicies"),
    optional("security.istio.io", "peerauthentications"),
    optional("policy.linkerd.io", "servers"),
];
const CLUSTER_POLICIES: [(Resource, Need); 2] = [
    optional("cilium.io", "ciliumclusterwidenetworkpolicies"),
    optional("crd.projectcalico.org", "globalnetworkpolicies"),
];
/// These hold no serving certificate, so the apiserver is asked not to send them.
const OTHER_SECRETS: &str = "type!=helm.sh/release.v1,type!=kubernetes.io/service-account-token,\
                             type!=kubernetes.io/dockerconfigjson,type!=kubernetes.io/dockercfg";

/// Which webhooks to follow.
pub(crate) struct Scope<'s> {
    /// If there are none, the Service of every mutating hook.
    pub services: &'s [ServiceName],
    /// The workloads and Secrets that the command line names, which are kept wherever they are met.
    pub names: Vec<&'s str>,
}

/// One namespace that hooks lead to.
pub(super) struct Namespace<'n> {
    reader: &'n Reader<'n>,
    scope: &'n Scope<'n>,
    pub name: &'n str,
    /// The names of the Services to follow.
    services: &'n BTreeSet<String>,
    configurations: &'n [Value],
}

/// `only` is the one namespace to look in, if there is one.
pub(super) async fn read(reader: &Reader<'_>, only: Option<&str>, scope: &Scope<'_>) -> Result<Vec<Value>, String> {
    let mut configurations = reader.list_all(&CONFIGURATIONS, "", |_| true).await?;
    let namespaces = services_to_follow(&configurations, scope, only, reader.api.default_namespace());
    let read_one = async |namespace: Namespace<'_>| namespace.read_for_inject().await;
    let mut objects: Vec<_> =
        in_each(reader, scope, &namespaces, &configurations, read_one).await?.into_iter().flatten().collect();
    if only.is_some() || !scope.services.is_empty() {
        let is_read = |called: ServiceName| {
            let mut services = objects.iter().map(Object).filter(|object| object.kind_name() == "Service");
            services.any(|service| (service.namespace(), service.name()) == (&called.namespace, &called.name))
        };
        configurations.iter_mut().for_each(|it| keep_hooks(it, |hook| hook.service().is_some_and(is_read)));
    }
    objects.extend(configurations);
    objects.extend(reader.list_all(&CLUSTER_POLICIES, "", |_| true).await?);
    Ok(objects)
}

/// Reads several namespaces at once. `namespaces` has the names of the Services to follow in each.
pub(super) async fn in_each<T>(
    reader: &Reader<'_>,
    scope: &Scope<'_>,
    namespaces: &BTreeMap<String, BTreeSet<String>>,
    configurations: &[Value],
    read_one: impl AsyncFn(Namespace<'_>) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let reads = stream::iter(namespaces)
        .map(|(name, services)| read_one(Namespace { reader, scope, name, services, configurations }));
    reads.buffered(NAMESPACES_AT_ONCE).try_collect().await
}

/// Their names, by namespace.
fn services_to_follow(
    configurations: &[Value],
    scope: &Scope<'_>,
    only: Option<&str>,
    default_namespace: &str,
) -> BTreeMap<String, BTreeSet<String>> {
    let mutating = Webhook::all_in_each(configurations).filter(|hook| scope.services.is_empty() && hook.is_mutating());
    let mut services: Vec<_> = mutating.filter_map(Webhook::service).collect();
    services.retain(|service| only.is_none_or(|only| only == service.namespace));
    for given in scope.services {
        let called =
            Webhook::all_in_each(configurations).filter_map(Webhook::service).filter(|it| it.name == given.name);
        let namespaces = match Some(&*given.namespace).filter(|it| !it.is_empty()).or(only) {
            Some(namespace) => vec![namespace.to_owned()],
            None if called.clone().next().is_some() => called.map(|it| it.namespace).collect(),
            None => vec![default_namespace.to_owned()],
        };
        services.extend(namespaces.into_iter().map(|namespace| ServiceName { namespace, ..given.clone() }));
    }
    by_namespace(services.into_iter())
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

    async fn read_for_inject(&self) -> Result<Vec<Value>, String> {
        let backends = self.read_backends().await?;
        let workloads = backends.iter().filter(|it| Object(it).kind() == Some(Kind::Workload));
        let accounts: Vec<_> = workloads.map(|it| Workload(it).pod().service_account()).collect();
        let is_used = |account: &Value| accounts.contains(&Object(account).name());
        let policies =
            self.reader.list_all(&POLICIES, self.name, |it| self.is_made_for_ours(it) != Some(false)).await?;
        let accounts = self.reader.list_all(&[optional("", "serviceaccounts")], self.name, is_used).await?;
        Ok([backends, policies, accounts].into_iter().flatten().collect())
    }

    /// Whether an EndpointSlice belongs to a Service that we follow.
    pub fn has_slice(&self, slice: &Value) -> bool {
        Object(slice).label(SERVICE_LABEL).is_some_and(|name| self.services.contains(name))
    }

    /// For an object that `--standalone` made, whether its Service is one that we follow.
    fn is_made_for_ours(&self, object: &Value) -> Option<bool> {
        generated_for(Object(object)).map(|service| self.services.contains(&service))
    }

    /// Where a Service selects no template, its pods may label themselves, and are read to find whose they are.
    async fn workloads(&self, services: &[Service<'_>]) -> Result<(Vec<Value>, Vec<Value>), String> {
        let selectors: Vec<_> =
            services.iter().filter_map(|service| Some((service.selector()?, service.labels()))).collect();
        let is_selected = |workload: &Value| {
            selectors.iter().any(|(selector, _)| selects(selector, workload))
                || self.scope.names.contains(&Object(workload).name())
                || self.is_made_for_ours(workload) == Some(true)
        };
        let mut workloads = self.reader.list_all(&WORKLOADS, self.name, is_selected).await?;
        let mut pods = Vec::new();
        for (_, labels) in selectors.iter().filter(|(selector, _)| !workloads.iter().any(|it| selects(selector, it))) {
            let labels = labels.as_object().into_iter().flatten();
            let labels: Vec<_> = labels.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?))).collect();
            let selectors = ListParams::default().labels(&labels.join(","));
            pods.extend(self.reader.list(optional("", "pods"), self.name, selectors, |_| true).await?);
        }
        if !pods.is_empty() {
            let is_owner = |it: &Value| !is_selected(it) && pods.iter().any(|pod| Workload(it).runs(Object(pod)));
            workloads.extend(self.reader.list_all(&WORKLOADS, self.name, is_owner).await?);
        }
        Ok((workloads, pods))
    }

    /// Those that a hook's `caBundle` trusts, and those that a workload or the command line speaks of.
    async fn secrets(&self, workloads: &[Value]) -> Result<Vec<Value>, String> {
        let is_here = |hook: &Webhook<'_>| hook.service().is_some_and(|service| service.namespace == self.name);
        let bundles = Webhook::ca_bundles(Webhook::all_in_each(self.configurations).filter(is_here));
        let mentions: String = workloads.iter().map(|workload| Workload(workload).pod().0.to_string()).collect();
        let keep = |secret: &Value| {
            let (name, chains) = (Object(secret).name(), Secret(secret).certificates());
            let is_trusted =
                |bundle: &CaBundle| bundle.accepted_since(&chains).is_some() || bundle.has_signer_in(&chains);
            mentions.contains(name) || self.scope.names.contains(&name) || bundles.iter().any(is_trusted)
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

pub(super) fn keep_hooks(configuration: &mut Value, is_kept: impl Fn(Webhook<'_>) -> bool) {
    let are_kept: Vec<_> = Webhook::all_in(Object(configuration)).map(is_kept).collect();
    if let Some(Value::Array(hooks)) = configuration.get_mut("webhooks") {
        let mut are_kept = are_kept.into_iter();
        hooks.retain(|_| are_kept.next() == Some(true));
    }
}
