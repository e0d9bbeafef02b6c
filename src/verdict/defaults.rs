//! What the apiserver makes of a scalar that is absent from a built-in type. OpenAPI says little of it.

use self::Scalar::{Bool, Int, Text};

#[derive(Clone, Copy)]
pub(crate) enum Scalar {
    Text(&'static str),
    Int(i64),
    Bool(bool),
}

/// The defaults that depend on nothing else, by the name of a Go type, as of Kubernetes 1.34.
pub(crate) fn of(ty: &str) -> &'static [(&'static str, Scalar)] {
    match ty {
        "PodSpec" => &[
            ("restartPolicy", Text("Always")),
            ("terminationGracePeriodSeconds", Int(30)),
            ("dnsPolicy", Text("ClusterFirst")),
            ("schedulerName", Text("default-scheduler")),
        ],
        "Container" | "EphemeralContainer" => {
            &[("terminationMessagePath", Text("/dev/termination-log")), ("terminationMessagePolicy", Text("File"))]
        }
        "ContainerPort" | "EndpointPort" | "NetworkPolicyPort" | "ServicePort" => &[("protocol", Text("TCP"))],
        "Probe" => &[
            ("timeoutSeconds", Int(1)),
            ("periodSeconds", Int(10)),
            ("successThreshold", Int(1)),
            ("failureThreshold", Int(3)),
        ],
        "HTTPGetAction" => &[("path", Text("/")), ("scheme", Text("HTTP"))],
        "ObjectFieldSelector" => &[("apiVersion", Text("v1"))],
        "ConfigMapVolumeSource" | "SecretVolumeSource" | "DownwardAPIVolumeSource" | "ProjectedVolumeSource" => {
            &[("defaultMode", Int(0o644))]
        }
        "ServiceAccountTokenProjection" => &[("expirationSeconds", Int(3600))],
        "PersistentVolumeClaimSpec" => &[("volumeMode", Text("Filesystem"))],
        _ => of_workloads(ty),
    }
}

fn of_workloads(ty: &str) -> &'static [(&'static str, Scalar)] {
    match ty {
        "DeploymentSpec" => {
            &[("replicas", Int(1)), ("revisionHistoryLimit", Int(10)), ("progressDeadlineSeconds", Int(600))]
        }
        "RollingUpdateDeployment" => &[("maxUnavailable", Text("25%")), ("maxSurge", Text("25%"))],
        "RollingUpdateDaemonSet" => &[("maxUnavailable", Int(1)), ("maxSurge", Int(0))],
        "RollingUpdateStatefulSetStrategy" => &[("partition", Int(0))],
        "ReplicaSetSpec" | "ReplicationControllerSpec" => &[("replicas", Int(1))],
        "DaemonSetSpec" => &[("revisionHistoryLimit", Int(10))],
        "StatefulSetSpec" => {
            &[("replicas", Int(1)), ("podManagementPolicy", Text("OrderedReady")), ("revisionHistoryLimit", Int(10))]
        }
        "StatefulSetPersistentVolumeClaimRetentionPolicy" => {
            &[("whenDeleted", Text("Retain")), ("whenScaled", Text("Retain"))]
        }
        "CronJobSpec" => &[
            ("concurrencyPolicy", Text("Allow")),
            ("suspend", Bool(false)),
            ("successfulJobsHistoryLimit", Int(3)),
            ("failedJobsHistoryLimit", Int(1)),
        ],
        "HorizontalPodAutoscalerSpec" => &[("minReplicas", Int(1))],
        _ => &[],
    }
}

/// It is Always for the tag `latest`, stated or implied.
pub(crate) fn pull_policy(image: &str) -> &'static str {
    let (name, digest) = image.split_once('@').map_or((image, None), |(name, digest)| (name, Some(digest)));
    let tag = name.rsplit('/').next().and_then(|last| last.split_once(':')).map(|(_, tag)| tag);
    if tag.map_or(digest.is_none(), |tag| tag == "latest") { "Always" } else { "IfNotPresent" }
}

/// Whether 0 or `false` in a field of this name means something else than its absence. It goes by the name alone,
/// since custom resources embed these types and copy their conventions.
pub(super) fn zero_differs_from_absent(field: &str) -> bool {
    const OF_PODS: [&str; 15] = [
        "allowPrivilegeEscalation",
        "automountServiceAccountToken",
        "defaultMode",
        "enableServiceLinks",
        "fsGroup",
        "hostUsers",
        "mode",
        "runAsGroup",
        "runAsNonRoot",
        "runAsUser",
        "terminationGracePeriodSeconds",
        "tolerationSeconds",
        "deletionGracePeriodSeconds",
        "gracePeriodSeconds",
        "activeDeadlineSeconds",
    ];
    const OF_OTHERS: [&str; 17] = [
        "allocateLoadBalancerNodePorts",
        "attachRequired",
        "backoffLimit",
        "backoffLimitPerIndex",
        "completions",
        "failedJobsHistoryLimit",
        "maxFailedIndexes",
        "maxSurge",
        "maxUnavailable",
        "minReplicas",
        "parallelism",
        "replicas",
        "revisionHistoryLimit",
        "stabilizationWindowSeconds",
        "startingDeadlineSeconds",
        "successfulJobsHistoryLimit",
        "ttlSecondsAfterFinished",
    ];
    OF_PODS.contains(&field) || OF_OTHERS.contains(&field)
}
