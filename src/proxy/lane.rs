//! Where checks run, so that a large one stalls no small request, and a panic in one costs no answer.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};

use memchr::memmem::Finder;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use crate::verdict::{Fault, Reason};

/// Up to these sizes, work takes a fraction of a millisecond whatever the bytes are.
const LIGHT_TEXT: usize = 128 * 1024;
const LIGHT_PATCH: usize = 16 * 1024;

pub(super) fn is_heavy_text(text: &[u8]) -> bool {
    text.len() > LIGHT_TEXT
}

/// A few copies can double an object many times over, so `from` counts, and so does any escape that could spell it.
pub(super) fn is_heavy_patch(patch: &[u8], request: &[u8]) -> bool {
    static SIGNS: LazyLock<[Finder<'_>; 3]> = LazyLock::new(|| ["\"from\"", "\\u006", "\\u007"].map(Finder::new));
    let may_copy = || SIGNS.iter().any(|sign| sign.find(patch).is_some());
    !patch.is_empty() && (is_heavy_text(request) || patch.len() > LIGHT_PATCH || may_copy())
}

/// Heavy work runs on another thread, one piece at a time, which bounds its memory too.
pub(super) struct Lane(Arc<Semaphore>);

impl Lane {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }

    /// Only heavy work can have to wait, so only it can miss its `deadline`.
    pub async fn run<T: Send + 'static>(
        &self,
        heavy: bool,
        deadline: Option<Instant>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Fault> {
        if heavy {
            // Boxed, so that light work does not carry the room for this.
            return Box::pin(self.run_heavy(deadline, work)).await;
        }
        catch_unwind(AssertUnwindSafe(work)).map_err(|_| bug())
    }

    async fn run_heavy<T: Send + 'static>(
        &self,
        deadline: Option<Instant>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Fault> {
        let queued = async {
            let turn = self.0.clone().acquire_owned().await;
            let running = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                work()
            });
            running.await.map_err(|_| bug())
        };
        let Some(deadline) = deadline else { return queued.await };
        let late = |_| Err(Fault::plain(Reason::CheckLimit, "the checks ran past the deadline"));
        timeout_at(deadline, queued).await.unwrap_or_else(late)
    }
}

fn bug() -> Fault {
    Fault::plain(Reason::Internal, "a bug in failopen stopped the checks")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_is_a_fault_of_ours_and_frees_the_lane() {
        let lane = Lane::new();
        for heavy in [true, false] {
            assert_eq!(lane.run::<()>(heavy, None, || panic!("a bug")).await.unwrap_err().reason, Reason::Internal);
            assert_eq!(lane.run(heavy, None, || 1).await.unwrap(), 1);
        }
    }

    #[tokio::test]
    async fn light_work_passes_heavy_work() {
        let lane = Lane::new();
        let (sender, receiver) = std::sync::mpsc::channel();
        let heavy = lane.run(true, None, move || receiver.recv_timeout(std::time::Duration::from_secs(30)));
        let (heavy, _) = tokio::join!(heavy, lane.run(false, None, move || sender.send(7)));
        assert_eq!(heavy.unwrap(), Ok(7));
    }

    #[tokio::test]
    async fn heavy_work_that_misses_its_deadline_is_a_limit() {
        let (lane, (_sender, receiver)) = (Lane::new(), std::sync::mpsc::channel::<()>());
        let late = lane.run(true, Some(Instant::now()), move || receiver.recv()).await;
        assert_eq!(late.unwrap_err().reason, Reason::CheckLimit);
    }

    #[test]
    fn a_copy_is_heavy_however_it_is_spelt() {
        for key in ["from", r"\u0066rom", r"f\u0072om"] {
            assert!(
                is_heavy_patch(format!(r#"[{{"op":"copy","{key}":"/a","path":"/b"}}]"#).as_bytes(), b"{}"),
                "{key}"
            );
        }
        assert!(!is_heavy_patch(br#"[{"op":"add","path":"/a","value":"\u003c"}]"#, b"{}"));
    }
}
