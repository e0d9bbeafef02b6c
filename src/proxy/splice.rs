//! Copies TCP between a caller and the webhook, which is exactly what there would be with no sidecar.

use std::future::poll_fn;
use std::io;
use std::net::Shutdown;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::ReadBuf;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use super::drain::Drain;
use crate::client::socket::TLS_RECORD;
use crate::policy::deadline::LONGEST_TIMEOUT;

/// A cause that comes and goes must not churn connections. And the webhook's session ticket, which can cross the
/// first request, must not be taken for the answer to it.
const CAUSE_GONE_FOR: Duration = Duration::from_secs(10);
/// A caller that has said nothing for this long is unlikely to be about to.
const QUIET: Duration = Duration::from_secs(1);
/// More than a TLS alert after a ChangeCipherSpec, and less than the end of any handshake.
const MAX_ALERT: usize = 40;

/// What can be told of encrypted bytes.
struct Traffic {
    last: Instant,
    webhook_spoke_last: bool,
    /// The bytes that the caller has sent since the webhook first spoke.
    from_caller: Option<usize>,
}

/// Once it is no longer `needed`, the connection is closed between two calls, so that the caller dials again.
/// Returns whether the caller refused the webhook's certificate: all that it had to say to that was an alert.
pub(super) async fn run(
    caller: TcpStream,
    webhook: TcpStream,
    is_multiplexed: bool,
    drain: &Drain,
    is_needed: impl Fn() -> bool,
) -> bool {
    let opened = Instant::now();
    let traffic = Mutex::new(Traffic { last: opened, webhook_spoke_last: false, from_caller: None });
    let note = |is_webhook: bool, bytes: usize| {
        drain.activity.note();
        traffic.lock().note(is_webhook, bytes);
    };
    let requests = async {
        // A caller that has finished sending may still be waiting for its answer.
        if relay(&caller, &webhook, |bytes| note(false, bytes)).await.is_ok() {
            sleep(LONGEST_TIMEOUT).await;
        }
    };
    let needless = async {
        // In h2, the answer to one call says nothing of the others.
        let (mut needed, quiet) = (opened, if is_multiplexed { LONGEST_TIMEOUT } else { QUIET });
        while needed.elapsed() < CAUSE_GONE_FOR || !traffic.lock().is_between_calls(quiet) {
            sleep(QUIET / 2).await;
            if drain.has_started() {
                needed = opened;
            } else if is_needed() {
                needed = Instant::now();
            }
        }
    };
    tokio::select! {
        () = requests => {}
        _ = relay(&webhook, &caller, |bytes| note(true, bytes)) => {}
        () = needless => {}
    }
    matches!(traffic.into_inner().from_caller, Some(1..=MAX_ALERT))
}

impl Traffic {
    fn note(&mut self, is_webhook: bool, bytes: usize) {
        self.from_caller =
            if is_webhook { self.from_caller.or(Some(0)) } else { self.from_caller.map(|sent| sent + bytes) };
        (self.last, self.webhook_spoke_last) = (Instant::now(), is_webhook);
    }

    fn is_between_calls(&self, quiet: Duration) -> bool {
        self.webhook_spoke_last && self.last.elapsed() >= quiet
    }
}

async fn relay(from: &TcpStream, to: &TcpStream, note: impl Fn(usize)) -> io::Result<()> {
    loop {
        to.writable().await?;
        match poll_fn(|context| poll_copy(from, to, &note, context)).await {
            Ok(0) => return SockRef::from(to).shutdown(Shutdown::Write),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}

/// Takes from one socket only what the other has accepted, so that a spliced connection needs no buffer.
fn poll_copy(
    from: &TcpStream,
    to: &TcpStream,
    note: impl Fn(usize),
    context: &mut Context<'_>,
) -> Poll<io::Result<usize>> {
    ready!(from.poll_read_ready(context))?;
    let mut space = [0; 2 * TLS_RECORD];
    let mut peeked = ReadBuf::new(&mut space);
    if ready!(from.poll_peek(context, &mut peeked))? == 0 {
        return Poll::Ready(Ok(0));
    }
    let written = to.try_write(peeked.filled())?;
    let sent = space.get_mut(..written).unwrap_or_default();
    note(written);
    Poll::Ready(io::Read::read_exact(&mut &*SockRef::from(from), sent).map(|()| written))
}
