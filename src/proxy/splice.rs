//! Copies TCP between a caller and the webhook, which is exactly what there would be with no sidecar.

use std::future::poll_fn;
use std::io;
use std::net::Shutdown;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::activity::{Activity, QUIET};
use crate::client::socket::TLS_RECORD;
use crate::policy::deadline::LONGEST_TIMEOUT;
use crate::tls::Turns;

/// Once `should_end`, the connection is closed as soon as it can have no call in flight.
pub(super) async fn run(
    caller: TcpStream,
    mut webhook: TcpStream,
    hello: Vec<u8>,
    is_multiplexed: bool,
    all_callers: &Activity,
    should_end: impl Fn() -> bool,
) {
    if webhook.write_all(&{ hello }).await.is_err() {
        return;
    }
    let (activity, turns) = (Activity::default(), Mutex::new(Turns::default()));
    let turns = || turns.lock().unwrap_or_else(PoisonError::into_inner);
    let note = |by: fn(&mut Turns, &[u8]), bytes: &[u8]| {
        activity.note();
        all_callers.note();
        by(&mut turns(), bytes);
    };
    turns().caller_sent(&[]);
    let requests = async {
        // A caller that has finished sending may still be waiting for its answer.
        if relay(&caller, &webhook, |bytes| note(Turns::caller_sent, bytes)).await.is_ok() {
            sleep(LONGEST_TIMEOUT).await;
        }
    };
    let patience = || match should_end() {
        true if is_multiplexed || turns().awaits_answer => LONGEST_TIMEOUT,
        true => QUIET,
        _ => Duration::MAX,
    };
    tokio::select! {
        () = requests => {}
        _ = relay(&webhook, &caller, |bytes| note(Turns::webhook_sent, bytes)) => {}
        () = activity.idle(patience) => {}
    }
}

async fn relay(from: &TcpStream, to: &TcpStream, note: impl Fn(&[u8])) -> io::Result<()> {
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
    note: impl Fn(&[u8]),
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
    note(sent);
    Poll::Ready(io::Read::read_exact(&mut &*SockRef::from(from), sent).map(|()| written))
}
