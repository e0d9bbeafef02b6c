//! What a field means once the apiserver has filled in its defaults, and dropped what is gated.
//!
//! A gap here must err towards "equal": an unlisted scalar counts as unset when it is zero.

use std::borrow::Cow;

use crate::verdict::defaults::{self, Scalar};
use crate::verdict::json::Json;

/// A scalar after decoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Meaning<'a> {
    Absent,
    Text(Cow<'a, str>),
    /// An integer, a bool, or a quantity in thousandths.
    Number(i128),
    /// Something that we do not compare.
    Unknown,
}

impl Meaning<'_> {
    /// Outside a pointer, Go cannot tell a zero from nothing.
    pub fn or_zero(self) -> Self {
        match self {
            Self::Number(0) => Self::Absent,
            Self::Text(text) if text.is_empty() => Self::Absent,
            other => other,
        }
    }

    pub fn may_equal(&self, other: &Self) -> bool {
        self == other || *self == Self::Unknown || *other == Self::Unknown
    }
}

/// A field of one struct in an object.
pub(super) struct Place<'a> {
    pub ty: &'static str,
    pub field: &'static str,
    pub owner: Json<'a>,
    /// This is a Pod on the host's network.
    pub host_network: bool,
}

impl<'a> Place<'a> {
    pub fn is(&self, ty: &str, field: &str) -> bool {
        self.ty == ty && self.field == field
    }

    pub fn value(&self) -> Json<'a> {
        self.owner.get(self.field)
    }
}

pub(super) fn with_default<'a>(place: &Place<'a>, value: Meaning<'a>) -> Meaning<'a> {
    let text = |text| Meaning::Text(Cow::Borrowed(text));
    let sibling = |field| Meaning::Text(place.owner.get(field).text()).or_zero();
    let value = match (place.ty, place.field) {
        // The old name of the field is overwritten with the new one, and read only if that is empty.
        ("PodSpec", "serviceAccount") => return Meaning::Absent,
        _ if is_pointer(place) => value,
        _ => value.or_zero(),
    };
    if place.field == "terminationGracePeriodSeconds" && matches!(value, Meaning::Number(..0)) {
        // The apiserver turns a Pod's negative grace period into 1.
        return Meaning::Unknown;
    }
    if value != Meaning::Absent {
        return value;
    }
    match (place.ty, place.field) {
        ("PodSpec", "serviceAccountName") => sibling("serviceAccount"),
        ("PodSpec", "enableServiceLinks") => Meaning::Number(1),
        (_, "imagePullPolicy") => pull_policy(&place.owner.get("image").text()),
        ("ContainerPort", "hostPort") if place.host_network => {
            place.owner.get("containerPort").int().map_or(Meaning::Absent, |port| Meaning::Number(port.into()))
        }
        ("JobSpec", "completionMode") => text("NonIndexed"),
        ("ImageVolumeSource", "pullPolicy") => pull_policy(&place.owner.get("reference").text()),
        ("ISCSIVolumeSource" | "RBDVolumeSource" | "AzureDiskVolumeSource" | "ScaleIOVolumeSource", _) => {
            Meaning::Unknown
        }
        (ty, field) => match defaults::of(ty).iter().find(|(name, _)| *name == field) {
            Some(&(_, Scalar::Text(default))) => text(default),
            Some(&(_, Scalar::Int(default))) => Meaning::Number(default.into()),
            Some(&(_, Scalar::Bool(default))) => Meaning::Number(default.into()),
            None => Meaning::Absent,
        },
    }
}

/// Scalars behind a pointer, where a zero differs from nothing.
fn is_pointer(place: &Place<'_>) -> bool {
    matches!(place.ty, "SecurityContext" | "PodSecurityContext" | "WindowsSecurityContextOptions")
        || matches!(
            place.field,
            "optional" | "mode" | "defaultMode" | "terminationGracePeriodSeconds" | "tolerationSeconds"
        )
        || matches!(
            (place.ty, place.field),
            ("PodSpec", "automountServiceAccountToken" | "shareProcessNamespace" | "setHostnameAsFQDN" | "hostUsers")
                | ("PodSpec", "enableServiceLinks" | "priority")
                | ("EmptyDirVolumeSource", "sizeLimit")
        )
}

/// Whether an absent struct is created empty.
pub(super) fn is_made(place: &Place<'_>) -> bool {
    place.is("PodSpec", "securityContext") || (may_be_made(place) && !place.owner.has("image"))
}

/// A cluster that does not know a volume's source drops it, and makes an `emptyDir` of the volume.
pub(super) fn may_be_made(place: &Place<'_>) -> bool {
    let sources = || crate::verdict::types::Table::embedded().struct_named("Volume").map_or(&[][..], |ty| &ty.fields);
    place.is("Volume", "emptyDir")
        && !sources().iter().any(|field| !field.recent && *field.name != *"name" && place.owner.has(&field.name))
}

/// Whether a new struct may vanish because all that it holds is gated.
pub(super) fn is_dropped(place: &Place<'_>) -> bool {
    let value = place.value();
    let only_sleeps = |hook: Json<'_>| hook.has("sleep");
    only_sleeps(value)
        || (place.field == "lifecycle"
            && (value.has("stopSignal") || value.members().any(|(_, hook)| only_sleeps(hook))))
}

/// Whether a list that the stored object has may be defaulted back after a patch removes it.
pub(super) fn may_be_refilled(stored: &Place<'_>) -> bool {
    stored.field == "resizePolicy" && stored.value().items().all(|policy| policy.get("restartPolicy").is("NotRequired"))
}

/// Fields that 1.29 has, but drops while a feature gate is off.
pub(super) fn is_gated(place: &Place<'_>) -> bool {
    matches!(
        (place.ty, place.field),
        ("Container" | "EphemeralContainer", "resizePolicy" | "restartPolicy")
            | ("PodSpec", "hostUsers" | "resourceClaims" | "schedulingGates")
            | ("ResourceRequirements", "claims")
            | ("SecurityContext", "procMount")
            | ("LifecycleHandler", "sleep")
            | ("VolumeProjection", "clusterTrustBundle")
            | ("PersistentVolumeClaimSpec", "volumeAttributesClassName")
            | ("TopologySpreadConstraint", "minDomains" | "nodeAffinityPolicy" | "nodeTaintsPolicy")
            | (_, "matchLabelKeys" | "mismatchLabelKeys")
    )
}

/// The apiserver gives Always only if Go can parse the image's name. We are sure of that for plain ones.
fn pull_policy(image: &str) -> Meaning<'static> {
    let is_word = |word: &str| {
        (1..64).contains(&word.len()) && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
    };
    let is_plain =
        image.len() < 200 && image.strip_suffix(":latest").unwrap_or(image).split(['/', '.', '-']).all(is_word);
    match defaults::pull_policy(image) {
        "Always" if !is_plain => Meaning::Unknown,
        policy => Meaning::Text(policy.into()),
    }
}
