//! What calls have shown of the webhook: whether it can be reached, and whether it speaks TLS with us.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::tls::Name;

/// A caller chooses the name, and a Service has four.
const MAX_REFUSALS: usize = 64;

#[derive(Default)]
pub(crate) struct Health {
    is_unreachable: AtomicBool,
    /// It has served a POST of ours since it was last unreachable, so it needs no certificate that we lack.
    has_served: AtomicBool,
    /// By server name, so that a caller with an odd one cannot have all the others spliced.
    refusals: Mutex<Vec<Refusal>>,
}

#[derive(Clone)]
pub(crate) struct Refusal {
    pub name: Name,
    /// It finishes the handshake, and turns us away with an HTTP status.
    pub is_by_status: bool,
}

impl Health {
    pub fn is_unreachable(&self) -> bool {
        self.is_unreachable.load(Relaxed)
    }

    pub fn has_served(&self) -> bool {
        self.has_served.load(Relaxed)
    }

    pub fn note_unreachable(&self) {
        self.has_served.store(false, Relaxed);
        if !self.is_unreachable.swap(true, Relaxed) {
            tracing::warn!("the webhook is unreachable: closing connections, so that callers try another replica");
        }
    }

    pub fn note_reachable(&self, has_served: bool) {
        if has_served && !self.has_served() {
            self.has_served.store(true, Relaxed);
        }
        if self.is_unreachable() && self.is_unreachable.swap(false, Relaxed) {
            tracing::info!("the webhook answers again");
        }
    }

    pub fn refuses(&self, name: &Name) -> bool {
        self.lock().iter().any(|refusal| refusal.name == *name)
    }

    pub fn refusals(&self) -> Vec<Refusal> {
        self.lock().clone()
    }

    pub fn note_refusal(&self, refusal: Refusal) {
        self.note_reachable(false);
        let mut refusals = self.lock();
        refusals.retain(|known| known.name != refusal.name);
        if refusals.len() == MAX_REFUSALS {
            refusals.remove(0);
        }
        refusals.push(refusal);
    }

    pub fn forget_refusal(&self, name: &Name) {
        self.lock().retain(|refusal| refusal.name != *name);
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Refusal>> {
        self.refusals.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
