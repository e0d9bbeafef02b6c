//! Compares a spec with the stored one as the apiserver does: after decoding and defaulting, and by meaning.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::verdict::defaults::{self, Scalar};
use crate::verdict::json::Json;
use crate::verdict::quantity::Quantity;
use crate::verdict::rule::Check;
use crate::verdict::types::{Field, Struct, Table, Type};

pub(in crate::verdict) struct Comparison<'c> {
    /// Whether a field may change, given the name of its struct and its own.
    pub exempt: &'c dyn Fn(&str, &str) -> bool,
    /// A Pod gets defaults that a template does not.
    pub of_pod: bool,
    /// Whether adding a field counts although an older cluster would drop it, for being new or behind a feature gate.
    pub counts_gated: bool,
}

/// Reports, under the running rule, each place where `spec` differs from the stored object's.
pub(in crate::verdict) fn differences<'a>(check: &mut Check<'a>, comparison: &Comparison<'_>, spec: Json<'a>) {
    let table = Table::embedded();
    let ty = table.kind(&check.case.gvk).and_then(|root| table.as_struct(table.child(root, "spec")?));
    if let (Some(ty), true) = (ty, check.old.exists()) {
        let old = check.old.get("spec");
        let host_network = comparison.of_pod && spec.get("hostNetwork").is_true();
        Walk { check, comparison, host_network, is_recent: false }.fields(ty, spec, old, spec);
    }
}

pub(super) fn container_differences<'a>(check: &mut Check<'a>, container: Json<'a>, old: Json<'a>) {
    if let Some(ty) = Table::embedded().struct_named("EphemeralContainer") {
        let comparison = &Comparison { exempt: &|_, _| false, of_pod: true, counts_gated: false };
        Walk { check, comparison, host_network: false, is_recent: false }.fields(ty, container, old, container);
    }
}

struct Walk<'w, 'a> {
    check: &'w mut Check<'a>,
    comparison: &'w Comparison<'w>,
    host_network: bool,
    /// We are inside a field that the oldest supported Kubernetes lacks, whose defaults we do not list.
    is_recent: bool,
}

/// Where to report a difference: the nearest value that exists, and the field under it.
type Site<'a> = (Json<'a>, &'static str);

impl<'a> Walk<'_, 'a> {
    /// `near` is `new`, or its nearest ancestor if it is absent.
    fn fields(&mut self, ty: &'static Struct, new: Json<'a>, old: Json<'a>, near: Json<'a>) {
        for field in ty.fields.iter().filter(|field| !(self.comparison.exempt)(&ty.name, &field.name)) {
            let (new_value, old_value) = (new.get(&field.name), old.get(&field.name));
            let place = |owner| Place { ty: &ty.name, field: &field.name, owner, host_network: self.host_network };
            // Only a stored value shows that this cluster keeps the field.
            if (field.recent || is_gated(&place(new))) && !old_value.exists() && !self.comparison.counts_gated {
                continue;
            }
            let site = (near, &*field.name);
            let was_recent = self.is_recent;
            self.is_recent |= field.recent;
            match &field.ty {
                // The apiserver fills in a Pod's own resources from those of its containers.
                Type::Struct(_)
                    if self.comparison.of_pod && place(new).is("PodSpec", "resources") && new_value.exists() =>
                {
                    for (name, amount) in ["limits", "requests"]
                        .into_iter()
                        .flat_map(|it| new_value.get(it).members().map(move |(key, amount)| ((it, key), amount)))
                    {
                        self.value(&Type::Quantity, amount, old_value.get(name.0).member(&name.1.text()), (amount, ""));
                    }
                }
                Type::Map(_) if self.comparison.of_pod && place(new).is("ResourceRequirements", "requests") => {
                    let with_limits =
                        |owner: Json<'a>| owner.get("limits").members().chain(owner.get("requests").members());
                    self.entries(&Type::Quantity, with_limits(new), with_limits(old), site);
                }
                Type::Struct(_) => self.nested(field, (&place(new), &place(old)), site),
                Type::List(_) | Type::Map(_) if new_value.is_empty() && may_be_refilled(&place(old)) => {}
                Type::List(_) | Type::Map(_) => self.value(&field.ty, new_value, old_value, site),
                scalar => {
                    let [now, stored] =
                        [new, old].map(|owner| with_default(&place(owner), decode(scalar, owner.get(&field.name))));
                    let is_default = now == Meaning::Absent && !new_value.exists() && self.may_be_default(new, &stored);
                    self.check.require(now.may_equal(&stored) || is_default, site.0, site.1);
                }
            }
            self.is_recent = was_recent;
        }
    }

    /// Whether a stored scalar that `owner` now lacks may be a default that we do not know. Each release adds some.
    ///
    /// A webhook that sends on an update what it sent on the create writes the owner whole, without its defaults.
    fn may_be_default(&self, owner: Json<'a>, stored: &Meaning<'a>) -> bool {
        let is_written_whole = owner.touched() && owner.members().all(|(_, value)| value.touched());
        is_written_whole || (self.is_recent && stored.clone().or_zero() == Meaning::Absent)
    }

    fn nested(&mut self, field: &'static Field, (new, old): (&Place<'a>, &Place<'a>), site: Site<'a>) {
        let is_set = |place: &Place<'a>| field.by_value || place.value().exists() || is_made(place);
        match (is_set(new), is_set(old)) {
            (true, true) => self.value(&field.ty, new.value(), old.value(), site),
            (true, false) if is_dropped(new) && !self.comparison.counts_gated => {}
            (false, true) if may_be_made(new) => {}
            (new, old) => self.check.require(new == old, site.0, site.1),
        }
    }

    fn value(&mut self, ty: &'static Type, new: Json<'a>, old: Json<'a>, site: Site<'a>) {
        match ty {
            Type::Struct(_) => {
                if let Some(ty) = Table::embedded().as_struct(ty) {
                    self.fields(ty, new, old, if new.exists() { new } else { site.0 });
                }
            }
            Type::List(item) if new.items().count() == old.items().count() => {
                new.items().zip(old.items()).for_each(|(new, old)| self.value(item, new, old, (new, "")));
            }
            Type::List(_) => self.check.require(false, site.0, site.1),
            Type::Map(value) => self.entries(value, new.members(), old.members(), site),
            scalar => self.check.require(
                decode(scalar, new).or_zero().may_equal(&decode(scalar, old).or_zero()),
                site.0,
                site.1,
            ),
        }
    }

    fn entries<I: Iterator<Item = (Json<'a>, Json<'a>)>>(&mut self, ty: &'static Type, new: I, old: I, site: Site<'a>) {
        // Ordered, so that the same patch is always blamed at the same key.
        let index = |entries: I| entries.map(|(key, value)| (key.text(), value)).collect::<BTreeMap<Cow<'a, str>, _>>();
        let (new, old) = (index(new), index(old));
        if new.len() != old.len() || new.keys().any(|key| !old.contains_key(key)) {
            return self.check.require(false, site.0, site.1);
        }
        for (key, value) in new {
            self.value(ty, value, old.get(&key).copied().unwrap_or_default(), (value, ""));
        }
    }
}

fn decode<'a>(ty: &Type, value: Json<'a>) -> Meaning<'a> {
    match (ty, value.int()) {
        (Type::Any | Type::Time | Type::MicroTime | Type::Bytes | Type::Float, _) => Meaning::Unknown,
        _ if value.is_null() => Meaning::Absent,
        (Type::Quantity, _) => {
            Quantity::from_json(value).and_then(Quantity::millis).map_or(Meaning::Unknown, Meaning::Number)
        }
        (Type::Bool, _) => Meaning::Number(value.is_true().into()),
        (_, Some(int)) => Meaning::Number(int.into()),
        (_, None) => Meaning::Text(value.text()),
    }
}

// What a field means once the apiserver has filled in its defaults, and dropped what is gated.
//
// A gap here must err towards "equal": an unlisted scalar counts as unset when it is zero.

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

fn with_default<'a>(place: &Place<'a>, value: Meaning<'a>) -> Meaning<'a> {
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
fn is_made(place: &Place<'_>) -> bool {
    place.is("PodSpec", "securityContext") || (may_be_made(place) && !place.owner.has("image"))
}

/// A cluster that does not know a volume's source drops it, and makes an `emptyDir` of the volume.
fn may_be_made(place: &Place<'_>) -> bool {
    let sources = || crate::verdict::types::Table::embedded().struct_named("Volume").map_or(&[][..], |ty| &ty.fields);
    place.is("Volume", "emptyDir")
        && !sources().iter().any(|field| !field.recent && *field.name != *"name" && place.owner.has(&field.name))
}

/// Whether a new struct may vanish because all that it holds is gated.
fn is_dropped(place: &Place<'_>) -> bool {
    let value = place.value();
    let only_sleeps = |hook: Json<'_>| hook.has("sleep");
    only_sleeps(value)
        || (place.field == "lifecycle"
            && (value.has("stopSignal") || value.members().any(|(_, hook)| only_sleeps(hook))))
}

/// Whether a list that the stored object has may be defaulted back after a patch removes it.
fn may_be_refilled(stored: &Place<'_>) -> bool {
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
