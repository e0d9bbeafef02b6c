//! Reads what `audit` looks at. What RBAC forbids is left out and named, and the rest is still audited.

use std::collections::BTreeMap;

use kube::api::ListParams;
use serde_json::Value;

use super::api::Resource;
use super::reader::{Need, Reader, optional};
use super::webhooks::{self, CLUSTER_POLICIES, CONFIGURATIONS, NETWORK_POLICIES, Namespace, PLUGIN_POLICIES, SERVICES};
use crate::tools::audit::Live;
use crate::tools::check::pod_of;
use crate::tools::manifest::value::{list_mut, set, set_metadata};
use crate::tools::manifest::{Definition, Hook, Kind, Manifests, Object, SERVICE_LABEL};

const SLICES: (Resource, Need) = optional("discovery.k8s.io", "endpointslices");
/// The text of a page is held whole, and a definition may have a mebibyte.
const DEFINITIONS_PER_PAGE: u32 = 50;

pub(crate) struct Read {
    pub objects: Vec<Value>,
    pub live: Live,
    /// Whether both sorts of webhook configuration could be listed.
    pub has_every_hook: bool,
}

/// With `only`, just the webhooks whose Service is in that namespace. `flags` tell kubectl which cluster this is.
pub(super) async fn read(reader: Reader<'_>, only: Option<&str>, flags: Vec<String>) -> Result<Read, String> {
    let is_wanted = |hook: Hook<'_>| only.is_none_or(|only| hook.service().is_some_and(|it| it.namespace == only));
    let mut configurations = reader.list_all(&CONFIGURATIONS, "", |_| true).await?;
    configurations.iter_mut().for_each(|configuration| webhooks::keep_hooks(configuration, is_wanted));
    let definitions = read_definitions(&reader, is_wanted).await?;
    let converters = definitions.iter().filter_map(|it| Hook::converting(Definition(it)));
    let services = Hook::all_in_each(&configurations).chain(converters).filter_map(Hook::service);
    let services = webhooks::by_namespace(services);
    let policies = webhooks::read_policies(&reader, Need::Optional).await?;

    let read_one = async |namespace: Namespace<'_>| {
        let (name, mut objects) = (namespace.name, namespace.read_backends().await?);
        // The pods that were read to find a workload come again with the rest of its own.
        objects.retain(|it| Object(it).kind() != Some(Kind::Pod));
        let is_service = |name: &str, it: Object<'_>| it.kind() == Some(Kind::Service) && it.name() == name;
        let is_ours = |slice: &Value| {
            Object(slice).label(SERVICE_LABEL).is_some_and(|name| objects.iter().any(|it| is_service(name, Object(it))))
        };
        let slices = reader.list(SLICES, name, ListParams::default(), is_ours).await?;
        let (pods, unread) = read_pods(&reader, name, &objects, &policies).await?;
        let others = [&[optional("autoscaling", "horizontalpodautoscalers"), NETWORK_POLICIES][..], &PLUGIN_POLICIES];
        objects.extend([pods, reader.list_all(&others.concat(), name, |_| true).await?].concat());
        Ok((name.to_owned(), objects, slices, unread))
    };
    let (mut objects, mut namespaces, mut unread) = (Vec::new(), BTreeMap::new(), Vec::new());
    for (name, found, slices, refusals) in webhooks::in_each(&reader, &[], &services, &configurations, read_one).await?
    {
        objects.extend(found);
        unread.extend(refusals);
        let slices = reader.could_list(SLICES.0, &name).then_some(slices);
        namespaces.extend(reader.could_list(SERVICES.0, &name).then_some((name, slices)));
    }
    let is_asked_about =
        |it: &Value| Object(it).name().starts_with("kube-") || services.contains_key(Object(it).name());
    objects.extend(reader.list_all(&[optional("", "namespaces")], "", is_asked_about).await?);
    objects.extend(reader.list_all(&CLUSTER_POLICIES, "", |_| true).await?);
    objects.extend([configurations, definitions, policies].into_iter().flatten());
    let has_every_hook = CONFIGURATIONS.iter().all(|(resource, _)| reader.could_list(*resource, ""));
    unread.extend(reader.unknowns());
    let counts = reader.api.call_counts().await.map_err(|error| unread.push(error)).ok();
    let has_foreign_policies = CLUSTER_POLICIES.iter().all(|(resource, _)| reader.could_list(*resource, ""))
        && services.keys().all(|name| PLUGIN_POLICIES.iter().all(|(resource, _)| reader.could_list(*resource, name)));
    Ok(Read { objects, live: Live { namespaces, counts, has_foreign_policies, unread, flags }, has_every_hook })
}

/// Those with a conversion webhook, less their schemas.
async fn read_definitions(reader: &Reader<'_>, is_wanted: impl Fn(Hook<'_>) -> bool) -> Result<Vec<Value>, String> {
    let mut kept = Vec::new();
    let take = |mut definition: Value| {
        if Hook::converting(Definition(&definition)).is_some_and(&is_wanted) {
            list_mut(&mut definition, "/spec/versions").for_each(|version| set(version, "schema", Value::Null));
            ["annotations", "managedFields"].into_iter().for_each(|it| set_metadata(&mut definition, it, Value::Null));
            kept.push(definition);
        }
    };
    let resource = optional("apiextensions.k8s.io", "customresourcedefinitions");
    reader.for_each(resource, "", ListParams::default().limit(DEFINITIONS_PER_PAGE), take).await?;
    Ok(kept)
}

/// The pods of each workload, with a dry run of the next one if it has a policy; and a line for each dry run that failed.
async fn read_pods(
    reader: &Reader<'_>,
    namespace: &str,
    objects: &[Value],
    policies: &[Value],
) -> Result<(Vec<Value>, Vec<String>), String> {
    let manifests = Manifests::read(objects.iter().chain(policies));
    let (mut pods, mut unread) = (Vec::new(), Vec::new());
    for id in manifests.within("", Kind::Workload) {
        let (workload, own) = (manifests.object(id), manifests.workload(id));
        let selected = ListParams::default().labels(&own.selector().to_string());
        pods.extend(reader.list(optional("", "pods"), namespace, selected, |pod| own.runs(Object(pod))).await?);
        let Some(mut pod) = manifests.policy_for(id).and_then(|_| pod_of(workload.0)) else { continue };
        // A name that is in use is refused even in a dry run, and the owner is made up.
        ["name", "ownerReferences"].into_iter().for_each(|field| set_metadata(&mut pod, field, Value::Null));
        match reader.api.dry_run(namespace, &pod).await.admitted() {
            Ok((pod, _)) => pods.push(pod),
            Err(why) => unread.push(format!("whether the next pod of {workload} gets the sidecar is not known: {why}")),
        }
    }
    Ok((pods, unread))
}
