//! Accepts connections, as long as there are descriptors for them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::{AbortHandle, yield_now};
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::budget::ConnectionPermit;
use super::drain::Drain;
use super::handover::Spares;
use super::route::Callers;
use super::session::{Proxy, Session};
use super::socket::{Activity, LONG_HEADS};
use super::stack::Stack;
use crate::policy::Judge;
use crate::sidecar::client::Upstream;
use crate::sidecar::client::socket::{self, SHORTAGE_PAUSE};
use crate::sidecar::config::Settings;
use crate::sidecar::telemetry::{Occasional, Telemetry, admin};
use crate::sidecar::tls::Store;

/// Serves until the drain has gone quiet, and every connection has closed.
pub(crate) async fn serve(
    listener: TcpListener,
    settings: &Settings,
    judge: Arc<Judge>,
    (upstream, certificates): (Arc<Upstream>, Arc<Store>),
    drain: Arc<Drain>,
    telemetry: Telemetry,
) {
    let stack = Stack::new(settings, judge, &telemetry);
    let proxy = Arc::new(Proxy {
        may_splice: settings.may_splice(),
        stack,
        long_heads: Semaphore::new(LONG_HEADS).into(),
        callers: Callers::new(),
        spares: Spares::default(),
        refusal_warning: Occasional::default(),
        upstream,
        certificates,
        drain,
        telemetry,
    });
    let sessions = TaskTracker::new();
    let drained = async {
        proxy.drain.wait_for_quiet(settings.shutdown_delay).await;
        sessions.close();
        sessions.wait().await;
    };
    tokio::select! {
        () = accept(listener, &proxy, &sessions) => {}
        () = drained => {}
    }
}

async fn accept(listener: TcpListener, proxy: &Arc<Proxy>, sessions: &TaskTracker) {
    let (mut descriptors, warning) = (Descriptors::default(), Occasional::default());
    let warn = || {
        if warning.is_due() {
            tracing::warn!(
                "out of file descriptors, or at FAILOPEN_MAX_CONNECTIONS with no splice: new connections wait"
            );
        }
    };
    let free_descriptors = async |descriptors: &mut Descriptors| {
        if proxy.spares.close_oldest() {
            return yield_now().await;
        }
        warn();
        if descriptors.close_one() { yield_now().await } else { sleep(SHORTAGE_PAUSE).await }
    };
    loop {
        match listener.accept().await {
            Ok((stream, address)) => {
                while sessions.len() >= descriptors.max_callers() {
                    free_descriptors(&mut descriptors).await;
                }
                let permit = loop {
                    match permit(proxy) {
                        None if !proxy.may_splice => warn(),
                        permit => break permit,
                    }
                    sleep(SHORTAGE_PAUSE).await;
                };
                let (address, activity) = (address.ip(), Arc::<Activity>::default());
                let session = Session { proxy: proxy.clone(), address, activity: activity.clone(), permit };
                descriptors.add(address, sessions.spawn(session.run(stream)).abort_handle(), activity, sessions.len());
            }
            Err(error) if socket::is_shortage(&error) => free_descriptors(&mut descriptors).await,
            Err(_) => yield_now().await,
        }
    }
}

/// No caller's connection is closed for this: it may be about to use it, and does not send a POST again.
fn permit(Proxy { stack, spares, .. }: &Proxy) -> Option<ConnectionPermit> {
    loop {
        match stack.budget.try_connection() {
            None if spares.close_oldest() => {}
            permit => return permit,
        }
    }
}

// Keeps file descriptors free for new callers. One that has to wait for a descriptor loses its call, and under an Ignore
// hook its denial with it.

/// For the admin port's connections, and for the listeners, the TLS files, DNS and the runtime.
const RESERVED: u64 = admin::MAX_CONNECTIONS as u64 + 24;
/// The limit can be changed from outside, so it is read again after this long.
const LIMIT_REFRESH: Duration = Duration::from_secs(1);
/// A caller with a call to make has sent its next bytes by then, even on a busy machine.
const SILENCE: Duration = Duration::from_millis(500);

/// The callers' connections, oldest first. Some may have ended.
#[derive(Default)]
struct Descriptors {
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
