//! Accepts connections, as long as there are descriptors for them.

use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::yield_now;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::activity::Activity;
use super::budget::ConnectionPermit;
use super::callers::Callers;
use super::descriptors::Descriptors;
use super::drain::Drain;
use super::handover::Spares;
use super::session::{Proxy, Session};
use super::socket::LONG_HEADS;
use super::stack::Stack;
use crate::policy::Judge;
use crate::sidecar::client::Upstream;
use crate::sidecar::client::socket::{self, SHORTAGE_PAUSE};
use crate::sidecar::config::Settings;
use crate::sidecar::telemetry::{Occasional, Telemetry};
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
