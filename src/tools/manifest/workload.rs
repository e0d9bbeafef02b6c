//! A workload, and the spec of its pods.

use serde_json::{Map, Value};

use super::container::{Container, Security};
use super::object::Object;
use super::value::{at, list, text, views};
use super::volume::Volume;
use crate::verdict::Selector;

pub(crate) const POD: &str = "/spec/template/spec";
pub(crate) const TEMPLATE_ANNOTATIONS: &str = "/spec/template/metadata/annotations";
/// Says which template a pod of a StatefulSet or a DaemonSet came from.
pub(crate) const REVISION_LABEL: &str = "controller-revision-hash";
pub(crate) const POD_NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
pub(crate) const POD_INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";
/// A controller adds these to its pods, beside its template's.
pub(crate) const GENERATED_LABELS: [&str; 5] =
    ["pod-template-hash", REVISION_LABEL, "pod-template-generation", POD_NAME_LABEL, POD_INDEX_LABEL];

views! {
    Workload;
    /// A pod's `spec`.
    Pod;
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

    /// Whether a pod of its namespace is one of its own.
    pub fn runs(self, pod: Object<'_>) -> bool {
        let selector = Selector::from_value(at(self.0, "/spec/selector"), Selector::read);
        !selector.is_empty() && selector.matches(|key| pod.label(key))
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
        (Object(self.0).kind_name() != "DaemonSet").then(|| at(self.0, "/spec/replicas").as_u64().unwrap_or(1))
    }

    pub fn pod_annotation(self, key: &str) -> Option<&'v str> {
        at(self.0, TEMPLATE_ANNOTATIONS).get(key)?.as_str()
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
        at(self.0, "/terminationGracePeriodSeconds").as_u64().unwrap_or(30)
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
