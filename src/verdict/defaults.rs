//! What the apiserver makes of a scalar that is absent from a built-in type. OpenAPI says little of it.

use self::Scalar::{Bool, Int, Text};

// These are also read one by one, by the validation rules and by the views of manifests.
pub(crate) const FILE_MODE: u32 = 0o644;
pub(crate) const GRACE_PERIOD_SECONDS: u32 = 30;
pub(crate) const HOOK_PORT: u16 = 443;
pub(crate) const HOOK_TIMEOUT_SECONDS: u32 = 10;
pub(crate) const PROGRESS_DEADLINE_SECONDS: i64 = 600;
pub(crate) const PROTOCOL: &str = "TCP";
pub(crate) const REPLICAS: u32 = 1;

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
            ("terminationGracePeriodSeconds", Int(GRACE_PERIOD_SECONDS as i64)),
            ("dnsPolicy", Text("ClusterFirst")),
            ("schedulerName", Text("default-scheduler")),
        ],
        "Container" | "EphemeralContainer" => {
            &[("terminationMessagePath", Text("/dev/termination-log")), ("terminationMessagePolicy", Text("File"))]
        }
        "ContainerPort" | "EndpointPort" | "NetworkPolicyPort" | "ServicePort" => &[("protocol", Text(PROTOCOL))],
        "Probe" => &[
            ("timeoutSeconds", Int(1)),
            ("periodSeconds", Int(10)),
            ("successThreshold", Int(1)),
            ("failureThreshold", Int(3)),
        ],
        "HTTPGetAction" => &[("path", Text("/")), ("scheme", Text("HTTP"))],
        "ObjectFieldSelector" => &[("apiVersion", Text("v1"))],
        "ConfigMapVolumeSource" | "SecretVolumeSource" | "DownwardAPIVolumeSource" | "ProjectedVolumeSource" => {
            &[("defaultMode", Int(FILE_MODE as i64))]
        }
        "ServiceAccountTokenProjection" => &[("expirationSeconds", Int(3600))],
        "PersistentVolumeClaimSpec" => &[("volumeMode", Text("Filesystem"))],
        _ => of_workloads(ty),
    }
}

fn of_workloads(ty: &str) -> &'static [(&'static str, Scalar)] {
    match ty {
        "DeploymentSpec" => &[
            ("replicas", Int(REPLICAS as i64)),
            ("revisionHistoryLimit", Int(10)),
            ("progressDeadlineSeconds", Int(PROGRESS_DEADLINE_SECONDS)),
        ],
        "RollingUpdateDeployment" => &[("maxUnavailable", Text("25%")), ("maxSurge", Text("25%"))],
        "RollingUpdateDaemonSet" => &[("maxUnavailable", Int(1)), ("maxSurge", Int(0))],
        "RollingUpdateStatefulSetStrategy" => &[("partition", Int(0))],
        "ReplicaSetSpec" | "ReplicationControllerSpec" => &[("replicas", Int(REPLICAS as i64))],
        "DaemonSetSpec" => &[("revisionHistoryLimit", Int(10))],
        "StatefulSetSpec" => &[
            ("replicas", Int(REPLICAS as i64)),
            ("podManagementPolicy", Text("OrderedReady")),
            ("revisionHistoryLimit", Int(10)),
        ],
        "StatefulSetPersistentVolumeClaimRetentionPolicy" => {
            &[("whenDeleted", Text("Retain")), ("whenScaled", Text("Retain"))]
        }
        "CronJobSpec" => &[
            ("concurrencyPolicy", Text("Allow")),
            ("suspend", Bool(false)),
            ("successfulJobsHistoryLimit", Int(3)),
            ("failedJobsHistoryLimit", Int(1)),
        ],
        "HorizontalPodAutoscalerSpec" => &[("minReplicas", Int(REPLICAS as i64))],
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
