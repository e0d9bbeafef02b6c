//! A pod's own `resources`, which are for all of its containers together.

use serde_json::Value;

use super::record::Raised;
use super::refusal::Result;
use crate::tools::manifest::POD;
use crate::verdict::quantity::Quantity;

const NANOS_IN_A_MEBIBYTE: i128 = 1_000_000_000 << 20;

/// Adds failopen's share to an amount, so that the webhook keeps what it had. `None` if the pod states none.
pub(super) fn raise(workload: &mut Value, field: &str, resource: &str, share: &str) -> Result<Option<Raised>> {
    let Some(slot) = slot(workload, field, resource) else { return Ok(None) };
    let unusable = || format!("the pod's resources.{field}.{resource} is not a quantity that failopen can add to");
    let sum = amount(slot).zip(nanos(share)).map(|(own, share)| own + share).ok_or_else(unusable)?;
    let to = if resource == "memory" && sum % NANOS_IN_A_MEBIBYTE == 0 {
        format!("{}Mi", sum / NANOS_IN_A_MEBIBYTE)
    } else {
        Quantity::canonical(&format!("{sum}n")).ok_or_else(unusable)?
    };
    let from = std::mem::replace(slot, to.clone().into());
    Ok(Some(Raised { field: field.to_owned(), resource: resource.to_owned(), from, to }))
}

/// An amount that someone has changed since stays.
pub(super) fn lower(workload: &mut Value, Raised { field, resource, from, to }: &Raised) {
    if let Some(slot) = slot(workload, field, resource).filter(|slot| amount(slot) == nanos(to)) {
        slot.clone_from(from);
    }
}

fn slot<'v>(workload: &'v mut Value, field: &str, resource: &str) -> Option<&'v mut Value> {
    workload.pointer_mut(POD)?.get_mut("resources")?.get_mut(field)?.get_mut(resource).filter(|it| !it.is_null())
}

/// A quantity may be written as a number.
fn amount(value: &Value) -> Option<i128> {
    value.as_str().map_or_else(|| nanos(&value.to_string()), nanos)
}

pub(super) fn nanos(text: &str) -> Option<i128> {
    Quantity::parse(text.trim())?.nanos()
}
