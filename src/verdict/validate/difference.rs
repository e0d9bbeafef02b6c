//! Compares a spec with the stored one as the apiserver does: after decoding and defaulting, and by meaning.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::meaning::{self, Meaning, Place};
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
            if (field.recent || meaning::is_gated(&place(new))) && !old_value.exists() && !self.comparison.counts_gated
            {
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
                Type::List(_) | Type::Map(_) if new_value.is_empty() && meaning::may_be_refilled(&place(old)) => {}
                Type::List(_) | Type::Map(_) => self.value(&field.ty, new_value, old_value, site),
                scalar => {
                    let [now, stored] = [new, old]
                        .map(|owner| meaning::with_default(&place(owner), decode(scalar, owner.get(&field.name))));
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
        let is_set = |place: &Place<'a>| field.by_value || place.value().exists() || meaning::is_made(place);
        match (is_set(new), is_set(old)) {
            (true, true) => self.value(&field.ty, new.value(), old.value(), site),
            (true, false) if meaning::is_dropped(new) && !self.comparison.counts_gated => {}
            (false, true) if meaning::may_be_made(new) => {}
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
