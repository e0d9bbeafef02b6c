//! The steps from a host name to a stream: resolve, connect, shake hands.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;

use super::error::{Blame, CallError};
use super::socket;
use crate::config::values::Origin;
use crate::tls::Calling;

/// How long one address has to answer before the next is tried beside it, as RFC 8305 advises.
const HEAD_START: Duration = Duration::from_millis(250);
/// A server that closes every connection, or rejects our part of a TLS 1.3 handshake, has done so by then.
const SETTLED: Duration = Duration::from_millis(250);

/// A connection whose handshake is over, as far as a client can tell.
pub(crate) struct Secured {
    pub stream: TlsStream<TcpStream>,
    pub asked_for_certificate: bool,
}

/// Resolves the name afresh, and starts at another address each time, so that every replica gets connections.
pub(crate) async fn resolve(origin: &Origin) -> Result<Vec<SocketAddr>, CallError> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    if origin.host == "localhost" {
        return Ok(vec![(Ipv4Addr::LOCALHOST, origin.port).into(), (Ipv6Addr::LOCALHOST, origin.port).into()]);
    }
    let found = lookup_host((&*origin.host, origin.port)).await.map_err(|error| CallError::of_connect(&error))?;
    let mut found: Vec<_> = found.collect();
    let first = NEXT.fetch_add(1, Relaxed).checked_rem(found.len()).unwrap_or(0);
    found.rotate_left(first);
    Ok(found)
}

pub(crate) async fn tcp(addresses: Vec<SocketAddr>) -> Result<TcpStream, CallError> {
    let (mut addresses, mut attempts, mut failures) = (addresses.into_iter(), JoinSet::new(), Vec::new());
    loop {
        if let Some(address) = addresses.next() {
            attempts.spawn(async move { TcpStream::connect(address).await.map_err(|error| (address, error)) });
        }
        match timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(Ok(Ok(stream)))) => {
                socket::tune(&stream);
                return Ok(stream);
            }
            Ok(Some(failed)) => failures.extend(failed.ok().and_then(Result::err)),
            Ok(None) => break,
            Err(_) => {}
        }
    }
    // The address that we could not try may be the one that works. But a pod without IPv6 can never try those.
    let weight = |(address, error): &(SocketAddr, std::io::Error)| match CallError::of_connect(error).blame {
        Blame::Shortage if address.is_ipv4() || socket::is_shortage(error) => 2,
        Blame::Webhook => 1,
        _ => 0,
    };
    let error = failures.into_iter().max_by_key(weight).map(|(_, error)| error);
    Err(CallError::of_connect(&error.unwrap_or_else(|| std::io::ErrorKind::NotFound.into())))
}

pub(crate) async fn handshake(
    stream: TcpStream,
    tls: &Calling,
    name: ServerName<'static>,
) -> Result<Secured, CallError> {
    let (config, request) = tls.for_one_connection();
    let connected = TlsConnector::from(config).connect(name, stream).await;
    let mut stream = connected.map_err(|error| CallError::of_handshake(&error))?;
    stream.get_mut().1.set_buffer_limit(Some(socket::TLS_RECORD));
    Ok(Secured { stream, asked_for_certificate: request.was_made() })
}

/// Whether the server leaves a connection open while we say nothing.
pub(crate) async fn stays_open(stream: &mut (impl AsyncRead + Unpin)) -> bool {
    timeout(SETTLED, stream.read_u8()).await.is_err()
}
