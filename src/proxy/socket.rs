//! Sockets, and the descriptors that they use up.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};

use crate::config::values::Listen;

/// For the admin port, the TLS files, DNS and the runtime.
const RESERVED_DESCRIPTORS: u64 = 24;
/// What hyper may hold for one connection, each way. It bounds the size of a head too.
pub(super) const HTTP_BUFFER: usize = 64 * 1024;

pub(super) fn listen(address: Listen) -> io::Result<TcpListener> {
    let limit = getrlimit(Resource::Nofile);
    // Failing to raise the limit only lowers `connection_limit`.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    match address.ip {
        Some(ip) => bind((ip, address.port).into()),
        None => bind((Ipv6Addr::UNSPECIFIED, address.port).into())
            .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, address.port).into())),
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

/// Makes the kernel give up on a peer that is gone, or that has stopped reading, long after any apiserver would.
pub(super) fn tune(stream: &TcpStream) {
    let socket = SockRef::from(stream);
    // Each of these is an improvement, and none a need.
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(30)));
    #[cfg(target_os = "linux")]
    let _ = socket.set_tcp_user_timeout(Some(Duration::from_secs(60)));
}

/// How many connections each side may have, so that every caller can have one to the webhook.
pub(super) fn connection_limit() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 2).clamp(1, 1 << 20) as usize
}

/// Whether this is our own shortage, which says nothing about the peer.
pub(super) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

/// Implements `AsyncWrite` for a wrapper that changes only how its `stream` is read. `notice` is a method of the
/// wrapper to call at each write.
macro_rules! forward_writes {
    ($wrapper:ident $(<$inner:ident>)? $(, $notice:ident)?) => {
        impl$(<$inner: AsyncWrite + Unpin>)? AsyncWrite for $wrapper$(<$inner>)? {
            fn poll_write(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                $(self.$notice();)?
                Pin::new(&mut self.stream).poll_write(context, bytes)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                slices: &[io::IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                $(self.$notice();)?
                match slices {
                    // On a socket this is `send`, which takes a shorter way through the kernel than `writev`.
                    [only] => Pin::new(&mut self.stream).poll_write(context, only),
                    _ => Pin::new(&mut self.stream).poll_write_vectored(context, slices),
                }
            }

            fn is_write_vectored(&self) -> bool {
                self.stream.is_write_vectored()
            }

            fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.stream).poll_flush(context)
            }

            fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.stream).poll_shutdown(context)
            }
        }
    };
}
pub(super) use forward_writes;
