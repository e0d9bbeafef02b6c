//! How a caller's connection is read: with few system calls, and with buffers that stay within the memory formula.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::sidecar::client::socket::{self, TLS_RECORD};

/// What a Go server takes by default.
pub(super) const MAX_HEAD: usize = (1 << 20) + 4096;
/// A head up to this long, such as one with a large bearer token, fits in its connection's share of memory.
const SHORT_HEAD: usize = 32 << 10;
/// What all longer heads may have beyond that, together. hyper's buffer takes up to twice as much.
pub(super) const LONG_HEADS: usize = 8 << 20;
/// hyper doubles its buffer whenever a read fills it, so reads stop one byte short of its first size.
const MAX_READ: usize = 8192 - 1;

/// The encrypted stream. rustls reads 4 KiB at a time, which would be three system calls for a typical review. So the
/// start of each request is read ahead. The rest of a long one is not, since that memory would stay in use.
pub(super) struct ReadAhead<S> {
    stream: S,
    /// Unlike a `BufReader`'s buffer, this takes memory only while it holds bytes.
    ahead: Bytes,
    has_written: bool,
}

impl<S> ReadAhead<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, ahead: Bytes::new(), has_written: false }
    }

    fn note_write(&mut self) {
        self.has_written = true;
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ReadAhead<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            if !self.has_written {
                return Pin::new(&mut self.stream).poll_read(context, out);
            }
            let mut space = [MaybeUninit::uninit(); TLS_RECORD];
            let mut read = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut self.stream).poll_read(context, &mut read))?;
            (self.ahead, self.has_written) = (Bytes::copy_from_slice(read.filled()), false);
        }
        socket::move_into(&mut self.ahead, out);
        Poll::Ready(Ok(()))
    }
}

socket::forward_writes!(ReadAhead, on_write: note_write);

/// How many bytes of a request's head have been read: those that came with no call in flight, since the last write or the
/// last piece of a body. A webhook may answer before the body has all come, and the rest of that is no head.
#[derive(Clone, Default)]
pub(super) struct HeadLength(Arc<AtomicUsize>);

impl HeadLength {
    pub fn reset(&self) {
        self.0.store(0, Relaxed);
    }
}

/// The decrypted stream.
pub(super) struct CallerStream<S> {
    stream: S,
    activity: Arc<Activity>,
    head: HeadLength,
    long_heads: Arc<Semaphore>,
    /// hyper keeps the buffer that a long head has grown, so these are held until the connection ends.
    permits: Vec<OwnedSemaphorePermit>,
}

impl<S> CallerStream<S> {
    pub fn new(stream: S, activity: Arc<Activity>, head: HeadLength, long_heads: Arc<Semaphore>) -> Self {
        Self { stream, activity, head, long_heads, permits: Vec::new() }
    }

    fn note_write(&mut self) {
        self.activity.note();
        self.head.reset();
    }
}

impl<S: AsyncBufRead + Unpin> AsyncRead for CallerStream<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        let ready = ready!(Pin::new(&mut this.stream).poll_fill_buf(context))?;
        let length = ready.len().min(MAX_READ).min(out.remaining());
        let head = if this.activity.calls() == 0 { this.head.0.fetch_add(length, Relaxed) + length } else { 0 };
        if head > SHORT_HEAD * (1 + this.permits.len()) {
            // Waiting would not help: unfinished heads could hold all the permits, and each be waiting for more.
            let permit = this.long_heads.clone().try_acquire_many_owned(SHORT_HEAD as u32);
            this.permits.push(permit.map_err(|_| io::ErrorKind::OutOfMemory)?);
        }
        out.put_slice(ready.split_at(length).0);
        Pin::new(&mut this.stream).consume(length);
        this.activity.note();
        Poll::Ready(Ok(()))
    }
}

socket::forward_writes!(CallerStream, on_write: note_write);

// Tells when something has been idle, without reading a clock for each request.

#[derive(Default)]
pub(super) struct Activity {
    events: AtomicUsize,
    calls: TaskTracker,
}

impl Activity {
    pub fn note(&self) {
        self.events.fetch_add(1, Relaxed);
    }

    /// The call is in flight until the token is dropped.
    pub fn begin_call(&self) -> TaskTrackerToken {
        self.note();
        self.calls.token()
    }

    /// A count that grows with each event.
    pub fn events(&self) -> usize {
        self.events.load(Relaxed)
    }

    pub fn calls(&self) -> usize {
        self.calls.len()
    }

    /// Returns once there has been no event and no call for `limit`, give or take a tenth.
    pub async fn idle_for(&self, limit: Duration) {
        let (mut seen, mut since) = (self.events(), Instant::now());
        loop {
            sleep((limit / 10).max(Duration::from_millis(10))).await;
            let events = self.events();
            if events != seen || self.calls() > 0 {
                (seen, since) = (events, Instant::now());
            } else if since.elapsed() >= limit {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_call_restarts_the_idle_time() {
        let (activity, start) = (Activity::default(), Instant::now());
        let call = async {
            sleep(Duration::from_secs(4)).await;
            let _in_flight = activity.begin_call();
            sleep(Duration::from_millis(7100)).await;
        };
        tokio::join!(activity.idle_for(Duration::from_secs(5)), call);
        assert_eq!(start.elapsed().as_secs(), 16);
    }
}
