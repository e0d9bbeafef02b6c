//! A webhook that does what the test says.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio_rustls::rustls::{ALL_VERSIONS, ServerConfig, ServerConnection, StreamOwned};

use super::http::{Connection, Message};
use super::{pki, review};

pub enum Act {
    Reply(Message),
    /// Write these bytes, and close.
    Close(Vec<u8>),
    /// Write these bytes, and wait for the caller to close.
    Hang(Vec<u8>),
    /// Write these bytes, and then spaces until the caller closes.
    Endless(Vec<u8>),
}

impl From<Message> for Act {
    fn from(reply: Message) -> Self {
        Self::Reply(reply)
    }
}

type Script = Arc<dyn Fn(&Message) -> Act + Send + Sync>;

pub struct Webhook {
    pub port: u16,
    pub is_tls: bool,
    shared: Arc<Shared>,
    accepting: Mutex<Option<JoinHandle<()>>>,
    /// Bound and not listening, so that no other test gets the port while the webhook is down.
    _reservation: Socket,
}

struct Shared {
    tls: Mutex<Option<Arc<ServerConfig>>>,
    handshake_delay: Mutex<Duration>,
    script: Mutex<Script>,
    early_answer: Mutex<Option<Vec<u8>>>,
    last: Mutex<Option<Arc<Message>>>,
    streams: Mutex<Vec<Weak<TcpStream>>>,
    stopping: AtomicBool,
    calls: AtomicUsize,
    connections: AtomicUsize,
}

impl Webhook {
    pub fn start() -> Self {
        Self::with_tls(Some(pki::LEAF.server(ALL_VERSIONS, None)))
    }

    pub fn with_tls(tls: Option<Arc<ServerConfig>>) -> Self {
        let reservation = bind(0);
        let port = reservation.local_addr().unwrap().as_socket().unwrap().port();
        let is_tls = tls.is_some();
        let shared = Arc::new(Shared {
            tls: Mutex::new(tls),
            script: Mutex::new(Arc::new(|request| review::allow(request).into())),
            handshake_delay: Mutex::default(),
            early_answer: Mutex::default(),
            last: Mutex::default(),
            streams: Mutex::default(),
            stopping: AtomicBool::new(false),
            calls: AtomicUsize::new(0),
            connections: AtomicUsize::new(0),
        });
        let webhook = Self { port, is_tls, shared, accepting: Mutex::default(), _reservation: reservation };
        webhook.resume();
        webhook
    }

    pub fn script<A: Into<Act>>(&self, script: impl Fn(&Message) -> A + Send + Sync + 'static) {
        *self.shared.script.lock().unwrap() = Arc::new(move |request| script(request).into());
    }

    /// On new connections, this answers each request in place of the script, before its body is read.
    pub fn answer_heads_with(&self, answer: Option<Message>) {
        *self.shared.early_answer.lock().unwrap() = answer.as_ref().map(Message::to_bytes);
    }

    pub fn serve_with(&self, tls: Arc<ServerConfig>) {
        *self.shared.tls.lock().unwrap() = Some(tls);
    }

    pub fn delay_handshakes(&self, delay: Duration) {
        *self.shared.handshake_delay.lock().unwrap() = delay;
    }

    /// The last request, which is then forgotten.
    pub fn take_last(&self) -> Option<Arc<Message>> {
        self.shared.last.lock().unwrap().take()
    }

    pub fn calls(&self) -> usize {
        self.shared.calls.load(SeqCst)
    }

    /// Counts a connection once its handshake is over.
    pub fn connections_accepted(&self) -> usize {
        self.shared.connections.load(SeqCst)
    }

    pub fn connections_open(&self) -> usize {
        self.shared.streams.lock().unwrap().iter().filter(|stream| stream.strong_count() > 0).count()
    }

    pub fn close_connections(&self) {
        for stream in self.shared.streams.lock().unwrap().drain(..).filter_map(|stream| stream.upgrade()) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// As if the process had died.
    pub fn stop(&self) {
        if let Some(accepting) = self.accepting.lock().unwrap().take() {
            self.shared.stopping.store(true, SeqCst);
            let _ = TcpStream::connect(("127.0.0.1", self.port));
            accepting.join().unwrap();
        }
        self.close_connections();
    }

    pub fn resume(&self) {
        let (socket, shared) = (bind(self.port), self.shared.clone());
        socket.listen(4096).unwrap();
        shared.stopping.store(false, SeqCst);
        *self.accepting.lock().unwrap() = Some(thread::spawn(move || {
            for stream in TcpListener::from(socket).incoming().flatten().take_while(|_| !shared.stopping.load(SeqCst)) {
                let (handle, shared) = (Arc::new(stream.try_clone().unwrap()), shared.clone());
                shared.streams.lock().unwrap().push(Arc::downgrade(&handle));
                thread::spawn(move || (serve(stream, &shared), handle));
            }
        }));
    }
}

impl Drop for Webhook {
    fn drop(&mut self) {
        self.stop();
    }
}

pub fn bind(port: u16) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let address = std::net::SocketAddr::from(([127, 0, 0, 1], port)).into();
    // Sharing is switched on only after the kernel has picked a port that nobody else has.
    if port == 0 {
        socket.bind(&address).unwrap();
    }
    socket.set_reuse_port(true).unwrap();
    if port != 0 {
        socket.bind(&address).unwrap();
    }
    socket
}

fn serve(stream: TcpStream, shared: &Shared) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let peer = stream.peer_addr().ok();
    let delay = *shared.handshake_delay.lock().unwrap();
    thread::sleep(delay);
    let tls = shared.tls.lock().unwrap().clone();
    let (mut connection, has_client_certificate) = match tls {
        Some(config) => {
            let mut stream = StreamOwned::new(ServerConnection::new(config).unwrap(), stream);
            stream.conn.complete_io(&mut stream.sock)?;
            let has_certificate = stream.conn.peer_certificates().is_some();
            (Connection::over(stream), has_certificate)
        }
        None => (Connection::over(stream), false),
    };
    shared.connections.fetch_add(1, SeqCst);
    let early_answer = shared.early_answer.lock().unwrap().clone();
    loop {
        if let Some(answer) = &early_answer {
            let length = connection.read_head()?.header("content-length").unwrap().parse().unwrap();
            connection.write(answer)?;
            connection.read_exactly(length)?;
            continue;
        }
        let request = Arc::new(Message { has_client_certificate, peer, ..connection.read()? });
        *shared.last.lock().unwrap() = Some(request.clone());
        shared.calls.fetch_add(1, SeqCst);
        let script = shared.script.lock().unwrap().clone();
        match script(&request) {
            Act::Reply(reply) => connection.write(&reply.to_bytes())?,
            Act::Close(bytes) => return connection.write(&bytes),
            Act::Hang(bytes) => return connection.write(&bytes).map(|()| _ = connection.closes()),
            Act::Endless(bytes) => {
                connection.write(&bytes)?;
                return (0..100_000).try_for_each(|_| connection.write(&[b' '; 65536]));
            }
        }
    }
}
