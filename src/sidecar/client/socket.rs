//! What connections in both directions have in common.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes};
use rustix::io::Errno;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::ReadBuf;
use tokio::net::TcpStream;

/// The most that a TLS record holds, and so what rustls may keep for a peer that is slow to read.
pub(crate) const TLS_RECORD: usize = 16 * 1024;

/// How soon to look for a free descriptor again.
pub(crate) const SHORTAGE_PAUSE: Duration = Duration::from_millis(10);

/// Makes the kernel give up on a peer that is gone, or that has stopped reading, long after any apiserver would.
pub(crate) fn tune(stream: &TcpStream) {
    let socket = SockRef::from(stream);
    // Each of these is an improvement, and none a need.
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(30)));
    #[cfg(target_os = "linux")]
    let _ = socket.set_tcp_user_timeout(Some(Duration::from_secs(60)));
}

/// Whether this is our own shortage, which says nothing about the peer.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

/// Moves as much of `bytes` as fits, and frees their memory once none are left.
pub(crate) fn move_into(bytes: &mut Bytes, out: &mut ReadBuf<'_>) {
    let length = bytes.len().min(out.remaining());
    out.put_slice(bytes.split_at(length).0);
    if length == bytes.len() { *bytes = Bytes::new() } else { bytes.advance(length) }
}

/// Implements `AsyncWrite` for a wrapper that mainly changes how its `stream` is read. It calls the method `on_write`
/// after each write, and passes the result of each write and flush through the function `map_result`.
macro_rules! forward_writes {
    ($wrapper:ident $(, on_write: $on_write:ident)? $(, map_result: $map_result:ident)?) => {
        impl<S: AsyncWrite + Unpin> AsyncWrite for $wrapper<S> {
            fn poll_write(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.as_mut().poll_write_vectored(context, &[io::IoSlice::new(bytes)])
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                slices: &[io::IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                let written = std::task::ready!(Pin::new(&mut self.stream).poll_write_vectored(context, slices));
                $(self.$on_write();)?
                let result = Poll::Ready(written);
                $(let result = $map_result(result);)?
                result
            }

            fn is_write_vectored(&self) -> bool {
                self.stream.is_write_vectored()
            }

            fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                let result = Pin::new(&mut self.stream).poll_flush(context);
                $(let result = $map_result(result);)?
                result
            }

            fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.stream).poll_shutdown(context)
            }
        }
    };
}
pub(crate) use forward_writes;
