//! Listening sockets.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

use crate::sidecar::config::values::Listen;

pub(super) fn listen(address: Listen) -> io::Result<TcpListener> {
    let limit = getrlimit(Resource::Nofile);
    // Failing to raise the limit only leaves room for fewer callers.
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
