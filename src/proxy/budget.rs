//! The body bytes that may be held at once.

use std::sync::Arc;

use super::pages::{Pages, Spares};
use super::{BUSY, THRONG};
use crate::telemetry::Metrics;

/// Nearly all reviews are at most this large. Larger ones leave part of the budget to them.
pub(super) const SMALL: usize = 64 * 1024;
/// While less than this is held, speed counts for more than memory.
const ROOMY: usize = 1024 * 1024;
/// About what an idle connection holds, and what a streamed request adds on both sides.
const CONNECTION_COST: usize = 32 * 1024;
const REQUEST_COST: usize = 96 * 1024;

pub(super) struct Budget {
    pub max_body: usize,
    pub spares: Spares,
    total: usize,
    metrics: Arc<Metrics>,
}

impl Budget {
    pub fn new(max_body: usize, total: usize, metrics: Arc<Metrics>) -> Self {
        Self { max_body, spares: Spares::default(), total, metrics }
    }

    pub fn is_roomy(&self) -> bool {
        self.held() < ROOMY
    }

    pub fn is_tight(&self) -> bool {
        self.slack() == 0
    }

    /// Spare pages are kept only in room that no body is likely to need.
    pub fn recycle(&self, pages: Pages) {
        self.spares.keep(pages, self.slack());
    }

    /// How much more can be held before the budget is tight.
    fn slack(&self) -> usize {
        (self.for_large_bodies() / 2).saturating_sub(self.held())
    }

    /// Seven eighths, less what many connections and requests take. They cannot take the last quarter.
    fn for_large_bodies(&self) -> usize {
        let connections = (self.metrics.connections.get() as usize).saturating_sub(THRONG);
        let requests = (self.metrics.in_flight.get() as usize).saturating_sub(BUSY);
        let taken = connections * CONNECTION_COST + requests * REQUEST_COST;
        (self.total - self.total / 8).saturating_sub(taken).max(self.total / 4)
    }

    fn held(&self) -> usize {
        self.metrics.buffered_bytes.get() as usize
    }
}

/// One body's part of the budget, given back when this is dropped.
pub(super) struct Share {
    pub budget: Arc<Budget>,
    bytes: usize,
}

impl Share {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether the share is now at least this large.
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        let (budget, more) = (&*self.budget, bytes.saturating_sub(self.bytes));
        if more == 0 {
            return true;
        }
        let others = budget.metrics.buffered_bytes.inc_by(more as i64) as usize - self.bytes;
        let limit = if bytes > SMALL && others > 0 { budget.for_large_bodies() } else { budget.total };
        if others + bytes > limit {
            budget.metrics.buffered_bytes.dec_by(more as i64);
            return false;
        }
        self.bytes = bytes;
        if budget.is_tight() {
            budget.spares.clear();
        }
        true
    }

    pub fn give_back(&mut self) {
        self.budget.metrics.buffered_bytes.dec_by(std::mem::take(&mut self.bytes) as i64);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.give_back();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_crowd_leaves_less_for_large_bodies_and_as_much_for_small_ones() {
        let metrics = Arc::new(Metrics::new());
        let budget = Arc::new(Budget::new(16 * MIB, 64 * MIB, metrics.clone()));
        let admitted = |size| {
            let shares = std::iter::repeat_with(|| Share::new(&budget)).take(2000);
            let held: Vec<_> = shares.filter_map(|mut share| share.grow_to(size).then_some(share)).collect();
            held.len() * size / MIB
        };
        for (connections, requests, large) in [(512, 64, 56), (1024, 0, 40), (320, 320, 32), (100_000, 0, 16)] {
            metrics.connections.set(connections);
            metrics.in_flight.set(requests);
            assert_eq!((admitted(MIB), admitted(SMALL)), (large, 64), "{connections}, {requests}");
        }
    }
}
