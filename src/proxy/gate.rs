//! Paces a throng of connections, so that a request waits its turn in the kernel's buffer and not in our memory.
//!
//! A connection takes a seat to read a request, and leaves it to write the answer. A seat also runs out, so neither
//! stalled senders nor a hung webhook keep the others from being read, and from being answered in time.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_rustls::server::TlsStream;

use super::Proxy;
use super::read_ahead::ReadAhead;

pub(super) const SEATS: usize = 256;
/// With the number of seats, this lets in a thousand requests a second whatever they then do.
const SEAT_TIME: Duration = Duration::from_millis(250);
/// The most that is read at once while the proxy is busy: half a TLS record.
const SIP: usize = 8 * 1024;

/// An HTTP/1.1 caller's stream.
pub(super) struct Gate {
    stream: Box<TlsStream<ReadAhead>>,
    proxy: Arc<Proxy>,
    place: Place,
    waited: Waited,
}

enum Place {
    /// Between requests.
    Outside,
    Queued(Pin<Box<dyn Future<Output = Option<OwnedSemaphorePermit>> + Send>>),
    /// In a request. Any seat is held by a task, which ends with this, since hyper may stop reading for a long time.
    Inside(#[expect(dead_code, reason = "held for its drop")] Option<JoinSet<()>>),
}

/// How much of its deadline the next request has spent in the queue.
#[derive(Clone, Default)]
pub(super) struct Waited(Arc<Mutex<Duration>>);

impl Waited {
    pub fn replace(&self, waited: Duration) -> Duration {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), waited)
    }
}

impl Gate {
    pub fn new(stream: Box<TlsStream<ReadAhead>>, proxy: Arc<Proxy>, waited: Waited) -> Self {
        Self { stream, proxy, place: Place::Outside, waited }
    }

    /// Is ready once the connection may be read.
    fn poll_admit(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if matches!(self.place, Place::Outside) && self.proxy.is_thronged() {
            let (socket, tls) = self.stream.get_ref();
            if tls.wants_read() {
                ready!(socket.poll_readable(context))?;
            }
            self.place = Place::Queued(Box::pin(queue(self.proxy.clone(), self.waited.clone())));
        }
        if let Place::Queued(queued) = &mut self.place {
            let seat = ready!(queued.as_mut().poll(context));
            self.place = Place::Inside(seat.map(|seat| JoinSet::from_iter([sit(self.proxy.clone(), seat)])));
        }
        Poll::Ready(Ok(()))
    }

    /// hyper sizes its buffer by what reads return, and a streamed body holds several such buffers.
    fn poll_sip(&mut self, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let bytes = ready!(Pin::new(&mut self.stream).poll_fill_buf(context))?;
        let sip = bytes.get(..out.remaining().min(SIP)).unwrap_or(bytes);
        out.put_slice(sip);
        let taken = sip.len();
        Pin::new(&mut self.stream).consume(taken);
        Poll::Ready(Ok(()))
    }

    fn leave(&mut self) {
        if !matches!(self.place, Place::Queued(_)) {
            self.place = Place::Outside;
            self.waited.replace(Duration::ZERO);
        }
    }
}

async fn queue(proxy: Arc<Proxy>, waited: Waited) -> Option<OwnedSemaphorePermit> {
    let (since, answers) = (Instant::now(), proxy.upstream.answers());
    let seat = tokio::select! {
        biased;
        seat = proxy.seats.clone().acquire_owned() => seat.ok(),
        // A connection with an unread request would pass for idle, and be closed.
        () = proxy.lifecycle.until(|state| state.sheds()) => None,
    };
    // Time lost here while the webhook was answering others must not cut it short, and so buy an allow.
    if proxy.upstream.answers() == answers {
        waited.replace(since.elapsed());
    }
    seat
}

/// A seat lasts while the webhook is working through a backlog, which more requests would only join.
async fn sit(proxy: Arc<Proxy>, _seat: OwnedSemaphorePermit) {
    loop {
        let answers = proxy.upstream.answers();
        sleep(SEAT_TIME).await;
        if !proxy.upstream.is_backlogged() || proxy.upstream.answers() == answers {
            return;
        }
    }
}

impl AsyncRead for Gate {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let is_first = matches!(self.place, Place::Outside | Place::Queued(_));
        ready!(self.poll_admit(context))?;
        let read = if self.proxy.is_busy() {
            self.poll_sip(context, out)
        } else {
            Pin::new(&mut self.stream).poll_read(context, out)
        };
        match (&self.place, &read) {
            (Place::Outside, Poll::Ready(_)) => self.place = Place::Inside(None),
            // A socket can seem readable and have nothing.
            (Place::Inside(_), Poll::Pending) if is_first => self.leave(),
            _ => {}
        }
        read
    }
}

super::socket::forward_writes!(Gate, leave);
