//! Which of the last calls to the webhook failed. A dial can succeed while every call hangs.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use crate::verdict::Reason;

const KEPT: u32 = 32;

/// What the apiserver would count as a failed call, were there no sidecar.
pub(crate) const FAILED_CALLS: [Reason; 5] =
    [Reason::HttpError, Reason::BadEnvelope, Reason::Unreachable, Reason::Hangup, Reason::Timeout];

/// A bit for each call, with the newest lowest, under one more bit that marks where they start.
pub(crate) struct CallHistory(AtomicU64);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RecentCalls {
    pub count: u32,
    pub failed: u32,
    /// How many have failed since the last that did not.
    pub failed_in_a_row: u32,
}

impl CallHistory {
    pub fn new() -> Self {
        Self(AtomicU64::new(1))
    }

    pub fn record(&self, reason: Reason) {
        // Neither says anything of the webhook.
        if matches!(reason, Reason::Cancelled | Reason::Internal) {
            return;
        }
        let has_failed = u64::from(FAILED_CALLS.contains(&reason));
        let _ = self.0.fetch_update(Relaxed, Relaxed, |bits| {
            let (bits, start) = (bits << 1 | has_failed, 1 << KEPT);
            Some(if bits < start { bits } else { start | (bits % start) })
        });
    }

    pub fn read(&self) -> RecentCalls {
        let bits = self.0.load(Relaxed);
        let count = bits.ilog2();
        RecentCalls { count, failed: bits.count_ones() - 1, failed_in_a_row: bits.trailing_ones().min(count) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_calls_count() {
        let history = CallHistory::new();
        let after = |reason: Reason, times: u32| {
            (0..times).for_each(|_| history.record(reason));
            let RecentCalls { count, failed, failed_in_a_row } = history.read();
            [count, failed, failed_in_a_row]
        };
        assert_eq!(after(Reason::Cancelled, 1), [0, 0, 0]);
        assert_eq!(after(Reason::Timeout, 2), [2, 2, 2]);
        assert_eq!(after(Reason::Denied, 1), [3, 2, 0]);
        assert_eq!(after(Reason::Hangup, 100), [32, 32, 32]);
        assert_eq!(after(Reason::Ok, 31), [32, 1, 0]);
    }
}
