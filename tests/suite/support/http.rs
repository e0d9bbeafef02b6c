//! HTTP/1.1 with no library in between, so that a test decides every byte and every close.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use socket2::{Domain, Socket, Type};
use tokio_rustls::rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::pki;

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// A request or a response.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// The request line or the status line.
    pub line: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// For a request that the webhook got.
    pub has_client_certificate: bool,
    pub peer: Option<SocketAddr>,
}

impl Message {
    pub fn request(method: &str, target: &str, body: impl Into<Vec<u8>>) -> Self {
        Self { line: format!("{method} {target} HTTP/1.1"), body: body.into(), ..Self::default() }
            .with("host", "hook.default.svc")
    }

    pub fn response(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { line: format!("HTTP/1.1 {status} X"), body: body.into(), ..Self::default() }
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_lowercase(), value.to_owned()));
        self
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn target(&self) -> &str {
        self.line.split(' ').nth(1).unwrap()
    }

    pub fn status(&self) -> u16 {
        self.target().parse().unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Null if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = format!("{}\r\n", self.line).into_bytes();
        self.headers.iter().for_each(|(name, value)| bytes.extend(format!("{name}: {value}\r\n").bytes()));
        if self.header("transfer-encoding").is_none() {
            bytes.extend(format!("content-length: {}\r\n\r\n", self.body.len()).bytes());
            return [bytes, self.body.clone()].concat();
        }
        bytes.extend(b"\r\n");
        for chunk in self.body.chunks(10_000).chain([&[][..]]) {
            bytes.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
        bytes
    }
}

pub struct Connection(BufReader<Box<dyn Stream>>);

impl Connection {
    pub fn over(stream: impl Stream + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub fn plain(port: u16) -> io::Result<Self> {
        tcp(port).map(Self::over)
    }

    pub fn tls(port: u16) -> io::Result<Self> {
        handshake(port, pki::CLIENT.clone()).map(Self::over)
    }

    pub fn call(&mut self, request: &Message) -> io::Result<Message> {
        self.write(&request.to_bytes())?;
        self.read()
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)?;
        self.0.get_mut().flush()
    }

    pub fn read(&mut self) -> io::Result<Message> {
        let mut message = self.read_head()?;
        if message.header("transfer-encoding").is_none() {
            message.body =
                self.read_exactly(message.header("content-length").map_or(0, |length| length.parse().unwrap()))?;
            return Ok(message);
        }
        loop {
            let size = usize::from_str_radix(&self.line()?, 16).map_err(io::Error::other)?;
            message.body.extend(self.read_exactly(size)?);
            self.line()?;
            if size == 0 {
                return Ok(message);
            }
        }
    }

    pub fn read_head(&mut self) -> io::Result<Message> {
        let mut message = Message { line: self.line()?, ..Message::default() };
        while let Some((name, value)) = self.line()?.split_once(':') {
            message = message.with(name, value.trim());
        }
        Ok(message)
    }

    pub fn read_exactly(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Waits for the peer to close, and says whether it did.
    pub fn closes(&mut self) -> bool {
        self.0.fill_buf().map_or_else(|error| error.kind() != io::ErrorKind::WouldBlock, <[u8]>::is_empty)
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().to_owned()),
        }
    }
}

pub fn tcp(port: u16) -> io::Result<TcpStream> {
    tune(TcpStream::connect(("127.0.0.1", port))?)
}

/// From a second loopback address, as another pod would.
pub fn tcp_from_neighbour(port: u16) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from(([127, 0, 0, 2], 0)).into())?;
    socket.connect(&SocketAddr::from(([127, 0, 0, 1], port)).into())?;
    tune(socket.into())
}

fn tune(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    stream.set_write_timeout(Some(Duration::from_secs(60)))?;
    Ok(stream)
}

pub fn handshake(port: u16, config: Arc<ClientConfig>) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
    handshake_on(tcp(port)?, config)
}

pub fn handshake_on(
    stream: TcpStream,
    config: Arc<ClientConfig>,
) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
    let mut stream = StreamOwned::new(ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap(), stream);
    stream.conn.complete_io(&mut stream.sock)?;
    Ok(stream)
}
