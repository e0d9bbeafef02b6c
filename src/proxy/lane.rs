//! Where checks run, so that a large one stalls no small request, and a panic in one costs no answer.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::verdict::{Fault, Reason};

/// Up to these sizes, work takes a fraction of a millisecond whatever the bytes are.
const LIGHT_TEXT: usize = 128 * 1024;
const LIGHT_PATCH: usize = 16 * 1024;

pub(super) fn is_heavy_text(text: &[u8]) -> bool {
    text.len() > LIGHT_TEXT
}

/// A few copies can double an object many times over.
pub(super) fn is_heavy_patch(patch: &[u8]) -> bool {
    patch.len() > LIGHT_PATCH || memchr::memmem::find(patch, b"\"from\"").is_some()
}

/// Heavy work runs on another thread, one piece at a time, which bounds its memory too.
pub(super) struct Lane(Arc<Semaphore>);

impl Lane {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        heavy: bool,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Fault> {
        let result = if heavy {
            let turn = self.0.clone().acquire_owned().await;
            tokio::task::spawn_blocking(move || (work(), drop(turn)).0).await.ok()
        } else {
            catch_unwind(AssertUnwindSafe(work)).ok()
        };
        result.ok_or_else(|| Fault::plain(Reason::Internal, "a bug in failopen stopped the checks"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_is_a_fault_of_ours_and_frees_the_lane() {
        let lane = Lane::new();
        for heavy in [true, false] {
            assert_eq!(lane.run::<()>(heavy, || panic!("a bug")).await.unwrap_err().reason, Reason::Internal);
            assert_eq!(lane.run(heavy, || 1).await.unwrap(), 1);
        }
    }

    #[tokio::test]
    async fn light_work_passes_heavy_work() {
        let lane = Lane::new();
        let (sender, receiver) = std::sync::mpsc::channel();
        let heavy = lane.run(true, move || receiver.recv_timeout(std::time::Duration::from_secs(30)));
        let (heavy, _) = tokio::join!(heavy, lane.run(false, move || sender.send(7)));
        assert_eq!(heavy.unwrap(), Ok(7));
    }
}
