//! Where patches are checked, so that a large one stalls no small request, and a panic in one costs no answer.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::budget::Budget;
use crate::policy::Work;
use crate::verdict::{Fault, Reason};

/// Large work runs on another thread, one piece at a time, if there is memory for it.
#[derive(Clone)]
pub(super) struct Worker {
    turn: Arc<Semaphore>,
    budget: Arc<Budget>,
}

impl Worker {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { turn: Semaphore::new(1).into(), budget }
    }

    /// Only large work can have to wait, so only it can miss its `deadline`.
    pub async fn run<T: Send + 'static>(
        &self,
        deadline: Instant,
        start: impl FnOnce() -> Work<'static, T>,
    ) -> Result<T, Box<Fault>> {
        let (memory, work) = match catch_panic(start)? {
            Work::Done(result) => return Ok(result),
            Work::Large(memory, work) => (memory, work),
        };
        let queued = async {
            let permit = self.turn.clone().acquire_owned().await;
            let no_room = || Fault::plain(Reason::CheckLimit, "too little memory was free to check so large a patch");
            let reservation = self.budget.try_reserve(memory).ok_or_else(no_room)?;
            let running = tokio::task::spawn_blocking(move || {
                let _held = (reservation, permit);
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

    fn worker() -> Worker {
        Worker::new(Budget::new(1 << 20, 1 << 20, 1, Default::default()))
    }

    #[tokio::test]
    async fn large_work_runs_only_if_there_is_memory_for_it() {
        let (worker, later) = (worker(), Instant::now() + LONG);
        let run = || worker.run(later, || Work::Large(1 << 20, Box::new(|| ())));
        let other = worker.budget.reserve(1 << 19);
        assert_eq!(run().await.unwrap_err().reason, Reason::CheckLimit);
        drop(other);
        assert!(run().await.is_ok() && run().await.is_ok());
    }

    #[tokio::test]
    async fn a_panic_is_a_fault_of_ours_and_frees_the_thread() {
        let (worker, later) = (worker(), Instant::now() + LONG);
        let small = worker.run::<()>(later, || panic!("a bug")).await;
        let large = worker.run::<()>(later, || Work::Large(0, Box::new(|| panic!("a bug")))).await;
        assert_eq!([small, large].map(|result| result.unwrap_err().reason), [Reason::Internal; 2]);
        assert_eq!(worker.run(later, || Work::Large(0, Box::new(|| 1))).await.unwrap(), 1);
    }

    #[tokio::test]
    async fn small_work_passes_large_work_and_queued_work_keeps_its_deadline() {
        let (worker, later, (sender, receiver)) = (worker(), Instant::now() + LONG, channel());
        let large = worker.run(later, || Work::Large(0, Box::new(move || receiver.recv_timeout(LONG))));
        let others = async {
            let queued = worker.run(Instant::now(), || Work::Large(0, Box::new(|| ()))).await;
            assert_eq!(queued.unwrap_err().reason, Reason::CheckLimit);
            worker.run(later, || Work::Done(sender.send(7))).await
        };
        assert_eq!(tokio::join!(biased; large, others).0.unwrap(), Ok(7));
    }
}
