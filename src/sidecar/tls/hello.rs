//! Reads a caller's ClientHello, and leaves it in the socket in case the connection is spliced.

use std::io;

use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::server::{Accepted, Acceptor};

/// One TLS record with its header. A real hello has under 2 KiB.
const MAX_HELLO: usize = 16 * 1024 + 5;

#[derive(Default)]
pub(crate) struct Hello {
    /// The server name that the caller asks for. One that dials an address sends none.
    pub name: Option<ServerName<'static>>,
    /// It offers h2 and not HTTP/1.1, which the apiserver never does.
    pub needs_h2: bool,
    /// With its length in bytes. `None` if rustls cannot read it; the webhook may yet be able to.
    pub(super) parsed: Option<Box<(Accepted, usize)>>,
}

impl Hello {
    /// Fails if the caller leaves first, as a TCP probe does. An unfinished hello takes none of our memory.
    pub async fn peek(stream: &TcpStream) -> io::Result<Self> {
        loop {
            let has_closed = stream.ready(Interest::READABLE).await?.is_read_closed();
            let incomplete = if has_closed { io::ErrorKind::UnexpectedEof } else { io::ErrorKind::WouldBlock };
            let peek = || {
                let mut space = [0; MAX_HELLO];
                let (length, _) = recv(stream, &mut space, RecvFlags::PEEK)?;
                Self::parse(space.get(..length).unwrap_or_default()).ok_or_else(|| incomplete.into())
            };
            match stream.try_io(Interest::READABLE, peek) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
    }

    pub fn is_readable(&self) -> bool {
        self.parsed.is_some()
    }

    /// `None` if there is more to come.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (mut acceptor, mut rest) = (Acceptor::default(), bytes);
        while !rest.is_empty() && acceptor.read_tls(&mut rest).is_ok_and(|read| read > 0) {}
        let accepted = match acceptor.accept() {
            Ok(Some(accepted)) => accepted,
            Ok(None) if bytes.len() < MAX_HELLO => return None,
            _ => return Some(Self::default()),
        };
        let hello = accepted.client_hello();
        let offers = |protocol: &[u8]| hello.alpn().into_iter().flatten().any(|offered| offered == protocol);
        Some(Self {
            name: hello.server_name().and_then(|name| name.to_owned().try_into().ok()),
            needs_h2: offers(b"h2") && !offers(b"http/1.1"),
            parsed: Some(Box::new((accepted, bytes.len() - rest.len()))),
        })
    }
}
