//! Opens one connection to the webhook.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_rustls::TlsConnector;

use super::body::Body;
use super::lifecycle::Counted;
use super::read_ahead::ReadAhead;
use super::{Proxy, socket};
use crate::config::values::Origin;

/// How long one address has to answer before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// What rustls may hold for a webhook that is slow to read: two records.
const SEND_BUFFER: usize = 32 * 1024;

pub(super) struct Connection {
    pub sender: SendRequest<Body>,
    /// Set by any byte that the webhook sends.
    pub heard: Arc<AtomicBool>,
    pub opened: Instant,
}

pub(super) async fn connect(proxy: &Proxy, open: Counted) -> io::Result<Connection> {
    let stream = tcp(&proxy.settings.upstream).await?;
    if !proxy.settings.upstream.tls {
        return speak_http(stream, open).await;
    }
    let config = proxy.certificates.client().ok_or(io::ErrorKind::NotFound)?;
    let name = proxy.settings.tls.upstream_name.clone();
    let mut stream = TlsConnector::from(config).connect(name, ReadAhead::new(stream)).await?;
    stream.get_mut().1.set_buffer_limit(Some(SEND_BUFFER));
    speak_http(stream, open).await
}

/// Resolves the name afresh, and starts at another address each time, so that every replica gets connections.
pub(super) async fn tcp(origin: &Origin) -> io::Result<TcpStream> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let addresses: Vec<SocketAddr> = if origin.host == "localhost" {
        vec![(Ipv4Addr::LOCALHOST, origin.port).into(), (Ipv6Addr::LOCALHOST, origin.port).into()]
    } else {
        let mut found: Vec<_> = lookup_host((&*origin.host, origin.port)).await?.collect();
        let turn = TURN.fetch_add(1, Relaxed).checked_rem(found.len()).unwrap_or(0);
        found.rotate_left(turn);
        found
    };
    let (mut addresses, mut attempts, mut first_error) = (addresses.into_iter(), JoinSet::new(), None);
    loop {
        if let Some(address) = addresses.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        match tokio::time::timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(Ok(Ok(stream)))) => {
                socket::tune(&stream);
                return Ok(stream);
            }
            Ok(Some(failed)) => first_error = first_error.or(failed?.err()),
            Ok(None) => return Err(first_error.unwrap_or_else(|| io::ErrorKind::NotFound.into())),
            Err(_) => {}
        }
    }
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    open: Counted,
) -> io::Result<Connection> {
    let heard = Arc::new(AtomicBool::new(false));
    let io = TokioIo::new(Listening { stream: Box::new(stream), heard: heard.clone(), _open: open });
    let mut builder = Builder::new();
    // Go's client takes what these let through, and a denial must not be lost to an untidy header.
    builder.allow_obsolete_multiline_headers_in_responses(true).allow_spaces_after_header_name_in_responses(true);
    let (sender, connection) =
        builder.max_buf_size(socket::HTTP_BUFFER).handshake(io).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(Connection { sender, heard, opened: Instant::now() })
}

/// A stream that tells when it has read something.
struct Listening<S> {
    stream: S,
    heard: Arc<AtomicBool>,
    _open: Counted,
}

impl<S: AsyncRead + Unpin> AsyncRead for Listening<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let polled = Pin::new(&mut self.stream).poll_read(context, buffer);
        if buffer.filled().len() > before {
            self.heard.store(true, Relaxed);
        }
        match polled {
            // Many servers end an answer that has no length by closing without a TLS goodbye, and Go accepts that.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            other => other,
        }
    }
}

socket::forward_writes!(Listening<S>);
