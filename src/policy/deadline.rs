//! How long to wait for the webhook.

use std::time::Duration;

use super::table::Policy;
use crate::verdict::hook_rules::Resource;

/// The apiserver rounds the time left up to a second, so this leaves at least a quarter of one to answer in.
pub(crate) const DEFAULT_MARGIN: Duration = Duration::from_millis(1250);
/// A client chooses its own timeout. It must not be able to cut a webhook short, and so buy an allow.
pub(crate) const FLOOR: Duration = Duration::from_millis(1500);
/// The longest `timeoutSeconds` that a webhook can have.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);
/// What the apiserver gives a write, admission included.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(34);

/// What a controller gives each write to its lease: half of its usual renew deadline.
pub(crate) const LEASE_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const LEASES: Resource<'_> = Resource { group: "coordination.k8s.io", version: "v1", name: "leases" };

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Deadline {
    pub cap: Option<Duration>,
    pub margin: Option<Duration>,
}

impl Deadline {
    /// The same deadline with a rule's own margin, if the rule has one.
    pub fn with_margin(self, margin: Option<Duration>) -> Self {
        Self { margin: margin.or(self.margin), ..self }
    }

    /// How long the webhook gets, out of the apiserver's `timeout`.
    pub fn wait(self, timeout: Duration, default_margin: Duration) -> Duration {
        let margin = self.margin.unwrap_or(default_margin);
        let wait = timeout.saturating_sub(margin).max(if margin.is_zero() { timeout } else { FLOOR });
        self.cap.map_or(wait, |cap| cap.min(wait))
    }
}

impl Policy {
    pub(super) fn default_margin(self) -> Duration {
        match self {
            Self::Ignore | Self::Repair => DEFAULT_MARGIN,
            Self::Inherit | Self::Fail => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(deadline: Deadline, seconds: u64, policy: Policy) -> u128 {
        deadline.wait(Duration::from_secs(seconds), policy.default_margin()).as_millis()
    }

    #[test]
    fn ignore_and_repair_answer_early_but_never_under_the_floor() {
        for policy in [Policy::Ignore, Policy::Repair] {
            let waits = [1, 2, 3, 10, 30].map(|seconds| wait(Deadline::default(), seconds, policy));
            assert_eq!(waits, [1500, 1500, 1750, 8750, 28750]);
        }
    }

    #[test]
    fn other_policies_have_a_margin_only_if_one_is_set() {
        assert_eq!(wait(Deadline::default(), 10, Policy::Inherit), 10_000);
        let deadline = Deadline { cap: None, margin: Some(Duration::from_secs(4)) };
        assert_eq!([10, 5].map(|seconds| wait(deadline, seconds, Policy::Fail)), [6000, 1500]);
    }

    #[test]
    fn the_cap_has_no_floor() {
        assert_eq!(wait(Deadline { cap: Some(Duration::from_millis(200)), margin: None }, 10, Policy::Ignore), 200);
    }
}
