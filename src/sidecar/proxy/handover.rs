//! Passes a connection to the webhook from a caller that has hung up to the next one, in place of a dial.
//!
//! The apiserver keeps only 25 idle connections, so a crowd of writers would otherwise cost the webhook a handshake for
//! most calls. This is no pool: a connection serves one caller at a time, and nobody waits for one.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::budget::ConnectionPermit;
use super::call::Body;
use crate::sidecar::client::{CURRENT, Caller, Connection, Upstream};
use crate::sidecar::tls::Handshake;

/// How old a connection's last answer may be, and the last full handshake. A server closes a connection that has been
/// idle for a few seconds, and only a handshake shows its present certificate and whether it asks for ours.
const MAX_AGE: Duration = Duration::from_secs(1);

/// Connections that wait for a caller, the newest last.
#[derive(Default)]
pub(super) struct Spares(Mutex<Vec<Spare>>);

/// A healthy connection to the webhook, with the time of its last answer, or else of its dial.
pub(super) type Unused = (Connection<Body>, Instant);

struct Spare {
    caller: Caller,
    unused: Unused,
    _permit: Option<ConnectionPermit>,
    /// Cancelled once the wait is over, whatever the reason.
    done: DropGuard,
}

impl Spares {
    /// Returns once the connection has been taken or closed. Until then it keeps its caller's `permit`.
    pub async fn offer(&self, caller: Caller, unused: Unused, permit: Option<ConnectionPermit>) {
        let ((connection, last_used), done) = (&unused, CancellationToken::new());
        let expires = *last_used + MAX_AGE;
        // A server that asks for a client certificate may come to require one, and no handshake of ours would show that.
        if connection.lacks_certificate || expires <= Instant::now() || !connection.hand_over(done.clone()) {
            return;
        }
        self.0.lock().push(Spare { caller, unused, _permit: permit, done: done.clone().drop_guard() });
        let _ = timeout_at(expires, done.cancelled()).await;
        done.cancel();
        self.0.lock().retain(|spare| !spare.done.token().is_cancelled());
    }

    /// A connection that was dialled as this caller's would be. It will cancel `closing` when the webhook closes it.
    pub fn take(&self, upstream: &Arc<Upstream>, caller: &Caller, closing: &CancellationToken) -> Option<Unused> {
        let mut spares = self.0.lock();
        let index = spares.iter().rposition(|spare| spare.caller == *caller)?;
        if upstream.origin.tls && !is_handshake_current(upstream, caller) {
            return None;
        }
        let Spare { unused, done: _done, .. } = spares.remove(index);
        (unused.1.elapsed() < MAX_AGE && unused.0.hand_over(closing.clone())).then_some(unused)
    }

    /// Makes room for a new caller. Says whether there was a connection to close.
    pub fn close_oldest(&self) -> bool {
        let mut spares = self.0.lock();
        (!spares.is_empty()).then(|| spares.remove(0)).is_some()
    }
}

/// Shakes hands again in the background before the last handshake is too old, so that a crowd never has to.
fn is_handshake_current(upstream: &Arc<Upstream>, Caller { name, .. }: &Caller) -> bool {
    let shown = upstream.handshakes.within(name.as_ref(), MAX_AGE);
    let is_current = matches!(shown, Some(Handshake::Accepted { wants_certificate: false, .. }));
    if is_current && upstream.handshakes.within(name.as_ref(), CURRENT).is_none() {
        upstream.probe_in_background(name.clone());
    }
    is_current
}
