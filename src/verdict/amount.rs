//! How much of a resource a container asks for, and how that adds up over a pod.

use super::json::Json;
use super::quantity::Quantity;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Amount {
    Absent,
    Millis(i128),
    /// It is too large to hold, LimitRanges disagree on its default, or their plugin may not run again.
    Unknown,
}

impl Amount {
    /// What a container or a pod spec has for a resource under `field`, which is `requests` or `limits`.
    pub fn stated(owner: Json<'_>, field: &str, resource: &str) -> Option<Self> {
        let amount = owner.at(&["resources", field]).member(resource);
        let read = || Quantity::from_json(amount).and_then(Quantity::millis).map_or(Self::Unknown, Self::Millis);
        amount.exists().then(read)
    }

    /// The most that runs at once: all containers with the sidecars, or an init container with the sidecars before it.
    pub fn total<'a>(spec: Json<'a>, amount: impl Fn(Json<'a>) -> Self) -> Self {
        let join = |one, other, by: fn(i128, i128) -> i128| match (one, other) {
            (Self::Absent, only) | (only, Self::Absent) => only,
            (Self::Millis(one), Self::Millis(other)) => Self::Millis(by(one, other)),
            _ => Self::Unknown,
        };
        let sum = |one, other| join(one, other, i128::saturating_add);
        let (mut sidecars, mut peak) = (Self::Absent, Self::Absent);
        for container in spec.get("initContainers").items() {
            let running = sum(sidecars, amount(container));
            peak = join(peak, running, i128::max);
            if container.get("restartPolicy").is("Always") {
                sidecars = running;
            }
        }
        join(peak, spec.get("containers").items().map(amount).fold(sidecars, sum), i128::max)
    }
}
