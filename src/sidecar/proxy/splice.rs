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
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::sidecar::client::socket::TLS_RECORD;

/// How often a splice asks whether it is still needed.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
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
pub(super) async fn run(caller: TcpStream, webhook: TcpStream, drain: &Drain, is_needed: impl Fn() -> bool) -> bool {
    let traffic = Mutex::new(Traffic { last: Instant::now(), webhook_spoke_last: false, from_caller: None });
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
        while (!drain.has_started() && is_needed()) || !traffic.lock().is_between_calls() {
            sleep(REVIEW_INTERVAL).await;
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

    /// What the webhook said last may be a session ticket, the head of a slow answer, or in h2 the answer to another
    /// call. So the only proof is that any call would have timed out.
    fn is_between_calls(&self) -> bool {
        self.webhook_spoke_last && self.last.elapsed() >= LONGEST_TIMEOUT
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
