//! Keeps file descriptors free for new callers. One that has to wait for a descriptor loses its call, and under an Ignore
//! hook its denial with it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::activity::Activity;
use crate::sidecar::telemetry::admin;

/// For the admin port's connections, and for the listeners, the TLS files, DNS and the runtime.
const RESERVED: u64 = admin::MAX_CONNECTIONS as u64 + 24;
/// The limit can be changed from outside, so it is read again after this long.
const LIMIT_REFRESH: Duration = Duration::from_secs(1);
/// A caller with a call to make has sent its next bytes by then, even on a busy machine.
const SILENCE: Duration = Duration::from_millis(500);

/// The callers' connections, oldest first. Some may have ended.
#[derive(Default)]
pub(super) struct Descriptors {
    open: Vec<OpenConnection>,
    /// How many callers there are descriptors for, and when that was worked out.
    max_callers: Option<(usize, Instant)>,
}

struct OpenConnection {
    address: IpAddr,
    task: AbortHandle,
    /// Its first event is its hello.
    activity: Arc<Activity>,
    /// Its count of events when it was last seen to change, and the time.
    seen: (usize, Instant),
}

impl Descriptors {
    /// Each caller needs a connection to the webhook too, whether it is terminated or spliced.
    pub fn max_callers(&mut self) -> usize {
        let read = || {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            ((limit.saturating_sub(RESERVED) / 2).clamp(1, 1 << 20) as usize, Instant::now())
        };
        self.max_callers.take_if(|(_, at)| at.elapsed() > LIMIT_REFRESH);
        self.max_callers.get_or_insert_with(read).0
    }

    /// `running` is how many connections have not ended.
    pub fn add(&mut self, address: IpAddr, task: AbortHandle, activity: Arc<Activity>, running: usize) {
        if self.open.len() > 2 * running {
            self.open.retain(|connection| !connection.task.is_finished());
        }
        self.open.push(OpenConnection { address, task, activity, seen: (0, Instant::now()) });
    }

    /// Closes one connection that has no call: one that never sent a hello while there are any, and then an idle one.
    /// The address that has most loses its oldest, so that no other pod can cost the apiserver a connection. Says
    /// whether one had been silent for long enough.
    pub fn close_one(&mut self) -> bool {
        self.max_callers = None;
        self.open.retain(|connection| !connection.task.is_finished());
        let (now, mut counts) = (Instant::now(), HashMap::<IpAddr, usize>::new());
        for OpenConnection { address, activity, seen, .. } in &mut self.open {
            *counts.entry(*address).or_default() += 1;
            if activity.events() != seen.0 || activity.calls() > 0 {
                *seen = (activity.events(), now);
            }
        }
        let rank = |it: &OpenConnection| (it.seen.0 > 0, Reverse(counts.get(&it.address)), it.seen.1);
        let without_call = self.open.iter().enumerate().filter(|(_, it)| it.activity.calls() == 0);
        let first = without_call.min_by_key(|(_, it)| rank(it)).filter(|(_, it)| now - it.seen.1 >= SILENCE);
        first.map(|(index, _)| index).map(|index| self.open.remove(index).task.abort()).is_some()
    }
}
