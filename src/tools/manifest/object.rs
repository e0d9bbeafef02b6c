//! What every object has.

use std::fmt;

use serde_json::Value;

use super::value::{at, list, text, views};
use crate::verdict::defaults::REPLICAS;

pub(crate) const LABELS: &str = "/metadata/labels";
pub(crate) const ANNOTATIONS: &str = "/metadata/annotations";

views! {
    /// It displays as `Kind namespace/name`.
    Object;
    /// It displays as `Kind/name`.
    OwnerReference;
}

/// The kinds that bear on a webhook.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    WebhookConfiguration,
    Service,
    /// A Deployment, a StatefulSet or a DaemonSet.
    Workload,
    Job,
    Pod,
    NetworkPolicy,
    /// A network plugin's or a mesh's own way to say who may connect.
    ForeignPolicy,
    DisruptionBudget,
    Autoscaler,
    Namespace,
    ServiceAccount,
    Secret,
    Role,
    RoleBinding,
    ClusterRole,
    ClusterRoleBinding,
    /// cert-manager's Certificate.
    Certificate,
    /// What OLM makes an operator's workloads and hooks from.
    ClusterServiceVersion,
    /// A CustomResourceDefinition.
    Definition,
    /// A MutatingAdmissionPolicy.
    AdmissionPolicy,
}

impl<'v> Object<'v> {
    /// A custom resource may share its kind's name with a built-in one, so the group counts too.
    pub fn kind(self) -> Option<Kind> {
        let group = self.api_version().split_once('/').map_or("", |(group, _)| group);
        Some(match (group, self.kind_name()) {
            (
                "" | "admissionregistration.k8s.io",
                "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration",
            ) => Kind::WebhookConfiguration,
            ("", "Service") => Kind::Service,
            ("" | "apps", "Deployment" | "StatefulSet" | "DaemonSet") => Kind::Workload,
            ("" | "batch", "Job") => Kind::Job,
            ("", "Pod") => Kind::Pod,
            ("" | "networking.k8s.io", "NetworkPolicy") => Kind::NetworkPolicy,
            (_, kind) if kind.ends_with("NetworkPolicy") => Kind::ForeignPolicy,
            ("security.istio.io", "AuthorizationPolicy" | "PeerAuthentication") | ("policy.linkerd.io", "Server") => {
                Kind::ForeignPolicy
            }
            ("" | "policy", "PodDisruptionBudget") => Kind::DisruptionBudget,
            ("", "ServiceAccount") => Kind::ServiceAccount,
            ("autoscaling", "HorizontalPodAutoscaler") => Kind::Autoscaler,
            ("", "Namespace") => Kind::Namespace,
            ("", "Secret") => Kind::Secret,
            ("rbac.authorization.k8s.io", "Role") => Kind::Role,
            ("rbac.authorization.k8s.io", "RoleBinding") => Kind::RoleBinding,
            ("rbac.authorization.k8s.io", "ClusterRole") => Kind::ClusterRole,
            ("rbac.authorization.k8s.io", "ClusterRoleBinding") => Kind::ClusterRoleBinding,
            ("cert-manager.io", "Certificate") => Kind::Certificate,
            ("operators.coreos.com", "ClusterServiceVersion") => Kind::ClusterServiceVersion,
            ("apiextensions.k8s.io", "CustomResourceDefinition") => Kind::Definition,
            ("admissionregistration.k8s.io", "MutatingAdmissionPolicy") => Kind::AdmissionPolicy,
            _ => return None,
        })
    }

    pub fn api_version(self) -> &'v str {
        text(self.0, "/apiVersion")
    }

    pub fn kind_name(self) -> &'v str {
        text(self.0, "/kind")
    }

    pub fn name(self) -> &'v str {
        text(self.0, "/metadata/name")
    }

    /// Empty if the manifest names none, so that the object lands wherever it is applied.
    pub fn namespace(self) -> &'v str {
        text(self.0, "/metadata/namespace")
    }

    /// An empty namespace, its own or the other, may turn out to be any.
    pub fn may_be_in(self, namespace: &str) -> bool {
        namespace.is_empty() || ["", namespace].contains(&self.namespace())
    }

    /// As kubectl takes it: `deployment/hook`.
    pub fn reference(self) -> String {
        format!("{}/{}", self.kind_name().to_lowercase(), self.name())
    }

    pub fn annotation(self, key: &str) -> Option<&'v Value> {
        at(self.0, ANNOTATIONS).get(key)
    }

    pub fn label(self, key: &str) -> Option<&'v str> {
        at(self.0, LABELS).get(key)?.as_str()
    }

    /// The name of an object that `inject` makes for this one. Dots part it, since a namespace cannot have one.
    pub fn derived_name(self, namespace: &str) -> String {
        format!("failopen.{namespace}.{}.{}", self.kind_name().to_lowercase(), self.name())
    }

    /// The namespace and the kind in such a name.
    pub fn derived_from(self) -> Option<[&'v str; 2]> {
        let ["failopen", namespace, kind, _] = self.name().splitn(4, '.').collect::<Vec<_>>()[..] else { return None };
        Some([namespace, kind])
    }

    /// The namespace, kind and name of what an autoscaler scales.
    pub fn scale_target(self) -> [&'v str; 3] {
        [self.namespace(), text(self.0, "/spec/scaleTargetRef/kind"), text(self.0, "/spec/scaleTargetRef/name")]
    }

    pub fn min_replicas(self) -> u64 {
        at(self.0, "/spec/minReplicas").as_u64().unwrap_or(REPLICAS.into())
    }

    /// Whether it was read from a cluster.
    pub fn is_live(self) -> bool {
        !text(self.0, "/metadata/resourceVersion").is_empty()
    }

    /// Whether a cluster has stored it, and so filled in what a rendered manifest leaves for later.
    pub fn has_uid(self) -> bool {
        !self.uid().is_empty()
    }

    pub fn uid(self) -> &'v str {
        text(self.0, "/metadata/uid")
    }

    pub fn is_being_deleted(self) -> bool {
        !at(self.0, "/metadata/deletionTimestamp").is_null()
    }

    /// Of a pod.
    pub fn is_ready(self) -> bool {
        list(self.0, "/status/conditions").any(|it| text(it, "/type") == "Ready" && text(it, "/status") == "True")
    }

    pub fn controller_reference(self) -> Option<OwnerReference<'v>> {
        self.owners().find(|owner| at(owner.0, "/controller") == true)
    }

    fn owners(self) -> impl Iterator<Item = OwnerReference<'v>> {
        list(self.0, "/metadata/ownerReferences").map(OwnerReference)
    }

    /// What keeps this object as it was, and so undoes a change to it.
    pub fn controller(self) -> Option<String> {
        let maps = [LABELS, ANNOTATIONS].into_iter().filter_map(|field| at(self.0, field).as_object());
        // OLM reconciles what it owns, and does not call itself the controller.
        let is_of_olm = self.owners().any(|owner| owner.kind() == "ClusterServiceVersion")
            || maps.flatten().any(|(key, _)| key.starts_with("olm.") || key.starts_with("operators.coreos.com/"));
        match self.controller_reference() {
            _ if is_of_olm => Some("OLM".to_owned()),
            Some(owner) => Some(format!("the {} {}", owner.kind(), owner.name())),
            None => (self.label("addonmanager.kubernetes.io/mode") == Some("Reconcile"))
                .then(|| "the addon manager".to_owned()),
        }
    }

    /// `automountServiceAccountToken`, of a ServiceAccount or of a pod's spec.
    pub fn automounts_token(self) -> Option<bool> {
        self.0.get("automountServiceAccountToken")?.as_bool()
    }
}

impl fmt::Display for Object<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace() {
            "" => write!(out, "{} {}", self.kind_name(), self.name()),
            namespace => write!(out, "{} {namespace}/{}", self.kind_name(), self.name()),
        }
    }
}

impl<'v> OwnerReference<'v> {
    pub fn kind(self) -> &'v str {
        text(self.0, "/kind")
    }

    pub fn name(self) -> &'v str {
        text(self.0, "/name")
    }

    pub fn uid(self) -> &'v str {
        text(self.0, "/uid")
    }
}

impl fmt::Display for OwnerReference<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.kind(), self.name())
    }
}

/// Whether the objects of a built-in kind have no namespace. It takes the kind, or the name of its resource.
pub(crate) fn is_cluster_scoped(name: &str) -> bool {
    // As of Kubernetes 1.34.
    const KINDS: &str = "APIService CertificateSigningRequest ClusterRole ClusterRoleBinding ComponentStatus CSIDriver \
        CSINode CustomResourceDefinition DeviceClass FlowSchema IngressClass IPAddress MutatingWebhookConfiguration \
        Namespace Node PersistentVolume PriorityClass PriorityLevelConfiguration ResourceSlice RuntimeClass \
        SelfSubjectAccessReview SelfSubjectReview SelfSubjectRulesReview ServiceCIDR StorageClass SubjectAccessReview \
        TokenReview ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration \
        VolumeAttachment VolumeAttributesClass";
    let singulars = [name, name.strip_suffix('s').unwrap_or(name), name.strip_suffix("es").unwrap_or(name)];
    let ending_in_y = name.strip_suffix("ies").map(|stem| format!("{stem}y"));
    let is_named =
        |kind: &str| singulars.into_iter().chain(ending_in_y.as_deref()).any(|it| kind.eq_ignore_ascii_case(it));
    KINDS.split(' ').any(is_named)
}

/// `stem`, or `stem-2` and so on: the first that is free.
pub(crate) fn free_name(stem: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut names = (1..).map(|number| if number == 1 { stem.to_owned() } else { format!("{stem}-{number}") });
    names.find(|name| !is_taken(name)).unwrap_or_default()
}
