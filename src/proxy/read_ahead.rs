//! Large reads from a socket, without a buffer for each connection.
//!
//! rustls asks for 4 KiB at a time, which would be a system call for each. A buffer is borrowed only while it holds
//! unread bytes, so thousands of waiting connections cost none.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

const SIZE: usize = 32 * 1024;

thread_local! {
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub(super) struct ReadAhead {
    stream: TcpStream,
    buffer: Vec<u8>,
    unread: Range<usize>,
}

impl ReadAhead {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, buffer: Vec::new(), unread: 0..0 }
    }

    pub fn poll_readable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() { self.stream.poll_read_ready(context) } else { Poll::Ready(Ok(())) }
    }

    fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.stream.poll_read_ready(context))?;
        let mut buffer = SPARE.take();
        buffer.resize(SIZE, 0);
        let mut space = ReadBuf::new(&mut buffer);
        let polled = Pin::new(&mut self.stream).poll_read(context, &mut space);
        self.unread = 0..space.filled().len();
        match self.unread.len() {
            0 => SPARE.set(buffer),
            _ => self.buffer = buffer,
        }
        polled
    }
}

impl AsyncRead for ReadAhead {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            ready!(self.poll_fill(context))?;
        }
        let taken = self.unread.start..self.unread.end.min(self.unread.start + out.remaining());
        self.unread.start = taken.end;
        out.put_slice(self.buffer.get(taken).unwrap_or_default());
        if self.unread.is_empty() && !self.buffer.is_empty() {
            SPARE.set(std::mem::take(&mut self.buffer));
        }
        Poll::Ready(Ok(()))
    }
}

super::socket::forward_writes!(ReadAhead);
