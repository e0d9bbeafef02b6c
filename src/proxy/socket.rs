//! Listening sockets, and the descriptors that connections use up.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

use crate::config::values::Listen;

/// For the admin port, the TLS files, DNS and the runtime.
const RESERVED_DESCRIPTORS: u64 = 24;

pub(super) fn listen(address: Listen) -> io::Result<TcpListener> {
    let limit = getrlimit(Resource::Nofile);
    // Failing to raise the limit only lowers `max_callers`.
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

/// How many callers there are descriptors for, since each needs a connection to the webhook too.
pub(super) fn max_callers() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 2).clamp(1, 1 << 20) as usize
}
