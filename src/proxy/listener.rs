//! Accepts connections, as long as there are descriptors for them.

use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::callers::Callers;
use super::drain::Drain;
use super::session::{Proxy, Session};
use super::socket::LONG_HEADS;
use super::stack::Stack;
use crate::client::Upstream;
use crate::client::socket::{self, SHORTAGE_PAUSE};
use crate::config::Settings;
use crate::policy::Judge;
use crate::telemetry::{Occasional, Telemetry, admin};
use crate::tls::Store;

/// For the admin port's connections, and for the listeners, the TLS files, DNS and the runtime.
const RESERVED_DESCRIPTORS: u64 = admin::MAX_CONNECTIONS as u64 + 24;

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
        room: stack.budget.connections.clone(),
        stack,
        long_heads: Semaphore::new(LONG_HEADS).into(),
        callers: Callers::new(),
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

/// No connection is ever closed to make room: its caller may be about to use it, and does not send a POST again.
async fn accept(listener: TcpListener, proxy: &Arc<Proxy>, sessions: &TaskTracker) {
    let warning = Occasional::default();
    let pause = || {
        if warning.is_due() {
            tracing::warn!(
                "out of file descriptors, or at FAILOPEN_MAX_CONNECTIONS with no splice: new connections wait"
            );
        }
        sleep(SHORTAGE_PAUSE)
    };
    loop {
        match listener.accept().await {
            Ok((stream, address)) => {
                let permit = loop {
                    if sessions.len() < max_callers() {
                        let permit = proxy.room.clone().try_acquire_owned().ok();
                        if permit.is_some() || proxy.may_splice {
                            break permit;
                        }
                    }
                    pause().await;
                };
                sessions.spawn(Session { proxy: proxy.clone(), address: address.ip(), permit }.run(stream));
            }
            Err(error) if socket::is_shortage(&error) => pause().await,
            Err(_) => tokio::task::yield_now().await,
        }
    }
}

/// How many callers there are descriptors for, since each needs a connection to the webhook too.
fn max_callers() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 2).clamp(1, 1 << 20) as usize
}
