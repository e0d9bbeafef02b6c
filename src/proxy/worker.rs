//! Where patches are checked, so that a large one stalls no small request, and a panic in one costs no answer.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use crate::policy::Work;
use crate::verdict::{Fault, Reason};

/// Large work runs on another thread, one piece at a time, which bounds its memory too.
pub(super) struct Worker(Arc<Semaphore>);

impl Worker {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }

    /// Only large work can have to wait, so only it can miss its `deadline`.
    pub async fn run<T: Send + 'static>(
        &self,
        deadline: Instant,
        start: impl FnOnce() -> Work<'static, T>,
    ) -> Result<T, Box<Fault>> {
        let work = match catch_panic(start)? {
            Work::Done(result) => return Ok(result),
            Work::Large(work) => work,
        };
        let queued = async {
            let permit = self.0.clone().acquire_owned().await;
            let running = tokio::task::spawn_blocking(move || {
                let _permit = permit;
                work()
            });
            running.await.map_err(|_| bug())
        };
        let late = |_| Err(Fault::plain(Reason::CheckLimit, "the checks ran past the deadline").into());
        // Boxed, so that small work does not carry the room for this.
        Box::pin(timeout_at(deadline, queued)).await.unwrap_or_else(late)
    }
}

pub(super) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, Box<Fault>> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| bug())
}

fn bug() -> Box<Fault> {
    Fault::plain(Reason::Internal, "a bug in failopen stopped the checks").into()
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::time::Duration;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[tokio::test]
    async fn a_panic_is_a_fault_of_ours_and_frees_the_thread() {
        let (worker, later) = (Worker::new(), Instant::now() + LONG);
        let small = worker.run::<()>(later, || panic!("a bug")).await;
        let large = worker.run::<()>(later, || Work::Large(Box::new(|| panic!("a bug")))).await;
        assert_eq!([small, large].map(|result| result.unwrap_err().reason), [Reason::Internal; 2]);
        assert_eq!(worker.run(later, || Work::Large(Box::new(|| 1))).await.unwrap(), 1);
    }

    #[tokio::test]
    async fn small_work_passes_large_work_and_queued_work_keeps_its_deadline() {
        let (worker, later, (sender, receiver)) = (Worker::new(), Instant::now() + LONG, channel());
        let large = worker.run(later, || Work::Large(Box::new(move || receiver.recv_timeout(LONG))));
        let others = async {
            let queued = worker.run(Instant::now(), || Work::Large(Box::new(|| ()))).await;
            assert_eq!(queued.unwrap_err().reason, Reason::CheckLimit);
            worker.run(later, || Work::Done(sender.send(7))).await
        };
        assert_eq!(tokio::join!(biased; large, others).0.unwrap(), Ok(7));
    }
}
