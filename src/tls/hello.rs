//! Reads a caller's ClientHello, and keeps its bytes in case the connection is spliced.

use std::io;
use std::sync::Arc;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::server::{Accepted, Acceptor};

/// The name that a caller asked for in its handshake.
pub(crate) type Name = Option<Arc<ServerName<'static>>>;

pub(crate) struct Hello {
    pub bytes: Vec<u8>,
    /// An error if rustls cannot read it. The webhook may yet be able to.
    pub accepted: io::Result<Accepted>,
}

impl Hello {
    /// Fails if the caller leaves first, as a TCP probe does. rustls bounds the size.
    pub async fn read(stream: &mut TcpStream) -> io::Result<Self> {
        let (mut acceptor, mut bytes) = (Acceptor::default(), Vec::new());
        loop {
            stream.readable().await?;
            let known = bytes.len();
            bytes.reserve(2048);
            if stream.read_buf(&mut bytes).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let mut fresh = bytes.get(known..).unwrap_or_default();
            while !fresh.is_empty() {
                acceptor.read_tls(&mut fresh)?;
            }
            if let Some(accepted) = acceptor.accept().transpose() {
                return Ok(Self { bytes, accepted: accepted.map_err(|(error, _)| io::Error::other(error)) });
            }
        }
    }

    pub fn name(&self) -> Name {
        let name = self.accepted.as_ref().ok()?.client_hello().server_name()?.to_owned();
        ServerName::try_from(name).ok().map(Arc::new)
    }

    pub fn offers_h2(&self) -> bool {
        let offers =
            |accepted: &Accepted| accepted.client_hello().alpn().into_iter().flatten().any(|name| name == b"h2");
        self.accepted.as_ref().is_ok_and(offers)
    }
}
