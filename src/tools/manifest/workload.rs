//! A workload, the spec of its pods, and their volumes.

use serde_json::{Map, Value};

use super::container::{Container, Security};
use super::object::Object;
use super::value::{at, list, text, views};
use crate::verdict::Selector;
use crate::verdict::defaults::{FILE_MODE, GRACE_PERIOD_SECONDS, REPLICAS};

pub(crate) const POD: &str = "/spec/template/spec";
pub(crate) const TEMPLATE_ANNOTATIONS: &str = "/spec/template/metadata/annotations";
/// Says which template a pod of a StatefulSet or a DaemonSet came from.
pub(crate) const REVISION_LABEL: &str = "controller-revision-hash";
pub(crate) const POD_NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
pub(crate) const POD_INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";
/// EKS gives this to each pod that runs on Fargate.
pub(crate) const FARGATE_LABEL: &str = "eks.amazonaws.com/fargate-profile";
/// A controller adds these to its pods, beside its template's.
pub(crate) const GENERATED_LABELS: [&str; 5] =
    ["pod-template-hash", REVISION_LABEL, "pod-template-generation", POD_NAME_LABEL, POD_INDEX_LABEL];
/// The kubelet writes these from objects in the cluster, so any pod can have the same.
const KUBELET_SOURCES: [&str; 3] = ["secret", "projected", "configMap"];

views! {
    Workload;
    /// A pod's `spec`.
    Pod;
    Volume;
    /// A Secret in a volume, alone or projected.
    SecretSource;
}

impl<'v> Workload<'v> {
    pub fn pod(self) -> Pod<'v> {
        Pod(at(self.0, POD))
    }

    pub fn pod_label(self, key: &str) -> Option<&'v str> {
        self.pod_labels()?.get(key)?.as_str()
    }

    pub fn pod_labels(self) -> Option<&'v Map<String, Value>> {
        at(self.0, "/spec/template/metadata/labels").as_object()
    }

    pub fn selector(self) -> Selector {
        Selector::from_value(at(self.0, "/spec/selector"), Selector::read)
    }

    /// Whether a pod of its namespace is one of its own. Another workload's pod, or a Job's, may have the same labels.
    pub fn runs(self, pod: Object<'_>) -> bool {
        let own = Object(self.0);
        let is_ours = pod.controller_reference().is_none_or(|it| match it.kind() {
            // A Deployment names each for itself and a hash.
            "ReplicaSet" => it.name().rsplit_once('-').is_some_and(|(stem, _)| stem == own.name()),
            kind => (kind, it.name()) == (own.kind_name(), own.name()),
        });
        is_ours && Some(self.selector()).is_some_and(|it| !it.is_empty() && it.matches(|key| pod.label(key)))
    }

    /// The labels of its pods that its selector looks at, or failing that all of them. No upgrade can change a selector.
    pub fn identifying_labels(self) -> Value {
        let selector = at(self.0, "/spec/selector");
        let is_selected = |key: &str| {
            at(selector, "/matchLabels").get(key).is_some()
                || list(selector, "/matchExpressions").any(|expression| text(expression, "/key") == key)
        };
        let mut labels = self.pod_labels().cloned().unwrap_or_default();
        if labels.keys().any(|key| is_selected(key)) {
            labels.retain(|key, _| is_selected(key));
        }
        labels.into()
    }

    /// `None` for a DaemonSet.
    pub fn replicas(self) -> Option<u64> {
        (Object(self.0).kind_name() != "DaemonSet")
            .then(|| at(self.0, "/spec/replicas").as_u64().unwrap_or(REPLICAS.into()))
    }

    /// How many pods its controller keeps. Only a cluster shows that of a DaemonSet.
    pub fn wanted_pods(self) -> u64 {
        self.replicas().or(at(self.0, "/status/desiredNumberScheduled").as_u64()).unwrap_or(0)
    }

    pub fn pod_annotation(self, key: &str) -> Option<&'v str> {
        at(self.0, TEMPLATE_ANNOTATIONS).get(key)?.as_str()
    }

    /// Whether its pods run on EKS's Fargate, as far as the template shows.
    pub fn asks_for_fargate(self) -> bool {
        const COMPUTE_TYPE: &str = "eks.amazonaws.com/compute-type";
        let pod = self.pod().0;
        self.pod_label(FARGATE_LABEL).is_some()
            || self.pod_annotation(COMPUTE_TYPE) == Some("fargate")
            || at(pod, "/nodeSelector").get(COMPUTE_TYPE).is_some_and(|it| it == "fargate")
            || list(pod, "/tolerations").any(|it| text(it, "/key") == COMPUTE_TYPE)
            || text(pod, "/schedulerName") == "fargate-scheduler"
    }

    /// How many pods a change to the template stops before their successors are ready.
    pub fn most_unavailable(self) -> u64 {
        let (wanted, is_deployment) = (self.wanted_pods(), Object(self.0).kind_name() == "Deployment");
        let strategy = at(self.0, if is_deployment { "/spec/strategy" } else { "/spec/updateStrategy" });
        // A number of pods, or a percentage of them.
        let pods = |field: &str, is_rounded_up: bool| {
            let value = at(strategy, "/rollingUpdate").get(field)?;
            let hundredths = || Some(value.as_str()?.strip_suffix('%')?.parse::<u64>().ok()?.saturating_mul(wanted));
            value.as_u64().or_else(|| hundredths().map(|it| if is_rounded_up { it.div_ceil(100) } else { it / 100 }))
        };
        match (pods("maxUnavailable", !is_deployment), pods("maxSurge", true)) {
            _ if text(strategy, "/type") == "Recreate" => wanted,
            // The default, which only a rendered manifest leaves out, is a quarter.
            (None, _) if is_deployment => wanted / 4,
            (None, _) | (Some(0), None | Some(0)) => 1,
            (Some(unavailable), _) => unavailable,
        }
    }

    /// Whether a change to the template leaves no pod running for a while. A DaemonSet's size is not in its manifest.
    pub fn rolls_with_downtime(self) -> bool {
        self.replicas().is_some_and(|replicas| (1..=self.most_unavailable()).contains(&replicas))
    }

    /// Whether a change to the template replaces every pod, with no further step.
    pub fn rolls_by_itself(self) -> bool {
        let strategy = at(self.0, "/spec/updateStrategy");
        text(strategy, "/type") != "OnDelete"
            && at(strategy, "/rollingUpdate/partition").as_u64().unwrap_or(0) == 0
            && at(self.0, "/spec/paused") != true
    }
}

impl<'v> Pod<'v> {
    /// Its containers and native sidecars: all that can serve a port.
    pub fn containers(self) -> impl Iterator<Item = Container<'v>> {
        let sidecars = list(self.0, "/initContainers").map(Container).filter(|container| container.is_native_sidecar());
        list(self.0, "/containers").map(Container).chain(sidecars)
    }

    /// Its containers and init containers.
    pub fn every_container(self) -> impl Iterator<Item = Container<'v>> {
        list(self.0, "/containers").chain(list(self.0, "/initContainers")).map(Container)
    }

    pub fn container(self, name: &str) -> Option<Container<'v>> {
        self.containers().find(|container| container.name() == name)
    }

    pub fn has_failopen(self) -> bool {
        self.containers().any(Container::is_failopen)
    }

    /// The pointer from the workload to a container of any sort.
    pub fn container_pointer(self, name: &str) -> Option<String> {
        ["/containers", "/initContainers"].into_iter().find_map(|field| {
            let index = list(self.0, field).position(|container| Container(container).name() == name)?;
            Some(format!("{POD}{field}/{index}"))
        })
    }

    pub fn volumes(self) -> impl Iterator<Item = Volume<'v>> {
        list(self.0, "/volumes").map(Volume)
    }

    pub fn volume(self, name: &str) -> Option<Volume<'v>> {
        self.volumes().find(|volume| volume.name() == name)
    }

    /// The Secrets in the volumes that a container mounts.
    pub fn secrets_of(self, container: Container<'v>) -> impl Iterator<Item = SecretSource<'v>> {
        container.mounts().filter_map(move |mount| self.volume(mount.name())).flat_map(Volume::secrets)
    }

    pub fn security(self) -> Security<'v> {
        Security(at(self.0, "/securityContext"))
    }

    /// A container's `runAsUser` or `runAsGroup`, which the pod may set for it.
    pub fn id_of(self, container: Container<'_>, field: &str) -> Option<u64> {
        container.security().id(field).or(self.security().id(field))
    }

    pub fn is_on_host_network(self) -> bool {
        at(self.0, "/hostNetwork") == true
    }

    pub fn is_windows(self) -> bool {
        let selects = |key: &str| at(self.0, "/nodeSelector").get(key).is_some_and(|os| os == "windows");
        text(self.0, "/os/name") == "windows" || selects("kubernetes.io/os") || selects("beta.kubernetes.io/os")
    }

    pub fn grace_seconds(self) -> u64 {
        at(self.0, "/terminationGracePeriodSeconds").as_u64().unwrap_or(GRACE_PERIOD_SECONDS.into())
    }

    pub fn service_account(self) -> &'v str {
        let named = ["/serviceAccountName", "/serviceAccount"].map(|field| text(self.0, field));
        named.into_iter().find(|name| !name.is_empty()).unwrap_or("default")
    }

    pub fn automounts_token(self) -> Option<bool> {
        Object(self.0).automounts_token()
    }

    pub fn has_pull_secret(self, name: &str) -> bool {
        list(self.0, "/imagePullSecrets").any(|secret| text(secret, "/name") == name)
    }

    pub fn field(self, name: &str) -> Option<&'v Value> {
        self.0.get(name)
    }
}

impl<'v> Volume<'v> {
    pub fn name(self) -> &'v str {
        text(self.0, "/name")
    }

    /// Whether it has a source of this type, such as `hostPath`.
    pub fn is(self, source_type: &str) -> bool {
        self.0.get(source_type).is_some()
    }

    /// The permission bits of the volume's files, which are known only if the kubelet writes them.
    pub fn default_mode(self) -> Option<u64> {
        let source = KUBELET_SOURCES.into_iter().find_map(|source_type| self.0.get(source_type))?;
        Some(at(source, "/defaultMode").as_u64().unwrap_or(FILE_MODE.into()))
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
