//! From a host name to a TCP stream. No dial waits for DNS, which the apiserver does not need to find a Service.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{io, iter};

use arc_swap::ArcSwap;
use nix::ifaddrs::getifaddrs;
use rustix::io::Errno;
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::error::{Blame, CallError};
use super::socket;
use crate::sidecar::config::values::Origin;
use crate::sidecar::telemetry::Occasional;
use crate::verdict::Reason;

/// How long a SYN may go unanswered before the next address is tried beside it, as RFC 8305 advises.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

pub(crate) struct Addresses {
    /// The result of the last lookup that found any, or why there has been none.
    known: ArcSwap<Result<Vec<Arc<Endpoint>>, CallError>>,
    /// The host and port to look up, unless the host is an address or `localhost`.
    name: Option<(String, u16)>,
    dials: AtomicUsize,
}

struct Endpoint {
    address: SocketAddr,
    refusals: Notify,
}

impl Addresses {
    pub(super) fn new(Origin { host, port, .. }: &Origin) -> Self {
        let fixed: Option<Vec<IpAddr>> = match &**host {
            "localhost" => Some(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]),
            host => host.parse().ok().map(|address| vec![address]),
        };
        let name = fixed.is_none().then(|| (host.clone(), *port));
        let pending =
            || CallError::new(Blame::Shortage, Reason::Internal, "the first lookup of the name has not ended");
        let known = fixed.map(|all| all.into_iter().map(|address| Endpoint::new((address, *port).into())).collect());
        Self { known: ArcSwap::from_pointee(known.ok_or_else(pending)), name, dials: AtomicUsize::new(0) }
    }

    /// Looks the name up, which no dial does. If that fails, the addresses from before stay.
    pub async fn refresh(&self) {
        let Some(name) = &self.name else { return };
        let (found, old) = (lookup_host(name).await, self.known.load_full());
        let same_or_new = |address| {
            let same = old.iter().flatten().find(|endpoint| endpoint.address == address);
            same.cloned().unwrap_or_else(|| Endpoint::new(address))
        };
        let found = found.map(|found| found.map(same_or_new).collect()).map_err(CallError::of_lookup);
        if found.is_ok() || old.is_err() {
            self.known.store(Arc::new(found));
        }
    }

    pub(super) async fn connect(&self, source: Option<Source>) -> Result<TcpStream, CallError> {
        let mut endpoints = Result::clone(&self.known.load())?;
        if self.name.is_some() {
            // Each dial starts at another address, so that every replica gets connections.
            let first = self.dials.fetch_add(1, Relaxed).checked_rem(endpoints.len()).unwrap_or(0);
            endpoints.rotate_left(first);
        }
        let (mut attempts, mut failures) = (JoinSet::new(), Vec::new());
        for next in endpoints.into_iter().map(Some).chain(iter::repeat(None)) {
            next.map(|endpoint| attempts.spawn(async move { (endpoint.address, endpoint.connect(source).await) }));
            match timeout(ATTEMPT_DELAY, attempts.join_next()).await {
                Ok(Some(Ok((_, Ok(stream))))) => return Ok(stream),
                Ok(Some(Ok((address, Err(error))))) => failures.push((address, error)),
                Ok(None) => break,
                _ => {}
            }
        }
        // The address that we could not try may be the one that works. But a pod without IPv6 can never try those.
        let weight = |(address, error): &(SocketAddr, io::Error)| match CallError::of_connect(error).blame {
            Blame::Shortage if address.is_ipv4() || socket::is_shortage(error) => 2,
            Blame::Webhook => 1,
            _ => 0,
        };
        let error = failures.into_iter().max_by_key(weight).map(|(_, error)| error);
        Err(CallError::of_connect(&error.unwrap_or_else(|| io::ErrorKind::NotFound.into())))
    }
}

impl Endpoint {
    fn new(address: SocketAddr) -> Arc<Self> {
        Arc::new(Self { address, refusals: Notify::new() })
    }

    /// kube-proxy refuses a Service that has no backend by ICMP, of which the kernel sends one a second. So another
    /// dial's refusal ends this one too, once a healthy replica would have answered its SYN.
    async fn connect(&self, source: Option<Source>) -> io::Result<TcpStream> {
        let refusal = self.refusals.notified();
        let connect = async {
            match source {
                Some(source) => source.connect(self.address).await,
                None => TcpStream::connect(self.address).await,
            }
        };
        let connected = tokio::select! {
            biased;
            connected = connect => connected,
            () = async { sleep(ATTEMPT_DELAY).await; refusal.await } => return Err(Errno::CONNREFUSED.into()),
        };
        let is_refusal = |error| matches!(Errno::from_io_error(error), Some(Errno::CONNREFUSED | Errno::HOSTUNREACH));
        if connected.as_ref().is_err_and(is_refusal) {
            self.refusals.notify_waiters();
        }
        connected.inspect(socket::tune)
    }
}

// The address from which a webhook on loopback is dialled. It may trust loopback, so it must see a loopback peer only
// if the caller was one.

/// Where a caller reached us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    reached: SocketAddr,
    is_from_loopback: bool,
}

impl Source {
    pub fn new(caller: IpAddr, mut reached: SocketAddr) -> Self {
        reached.set_ip(reached.ip().to_canonical());
        Self { reached, is_from_loopback: caller.to_canonical().is_loopback() && reached.ip().is_loopback() }
    }

    pub(super) async fn connect(self, webhook: SocketAddr) -> io::Result<TcpStream> {
        if !webhook.ip().is_loopback() && !webhook.ip().is_unspecified() {
            return TcpStream::connect(webhook).await;
        }
        if self.is_from_loopback {
            let is_same_family = self.reached.is_ipv4() == webhook.is_ipv4();
            return if is_same_family {
                connect(self.reached, webhook).await
            } else {
                TcpStream::connect(webhook).await
            };
        }
        let own = Some(self.reached).filter(|reached| !reached.ip().is_loopback());
        if let Some(own) = own.filter(|&own| can_reach(own, webhook)) {
            return connect(own, webhook).await;
        }
        Box::pin(self.connect_another_way(own, webhook)).await
    }

    /// For a caller that came by the other IP family, or on the host's network, whose firewall keeps other addresses
    /// from loopback. The webhook is then dialled where the caller would have found it with no sidecar.
    async fn connect_another_way(self, own: Option<SocketAddr>, webhook: SocketAddr) -> io::Result<TcpStream> {
        let at_webhooks_port = |mut address: SocketAddr| {
            address.set_port(webhook.port());
            address
        };
        let route = |from| (from, if can_reach(from, webhook) { webhook } else { at_webhooks_port(from) });
        let mut routes: Vec<_> = own.into_iter().chain(own_address_like(webhook)?).map(route).collect();
        // We may listen on the webhook's port ourselves, at another address.
        routes.retain(|&(_, to)| to != self.reached);
        let refusal = match first_to_accept(&routes).await {
            Err(error) if is_refusal(&error) && routes.iter().all(|&(_, to)| to != webhook) => error,
            result => return result,
        };
        // A webhook that nothing but loopback can reach has no other sort of peer, and must still get its calls. One
        // that has only just begun to listen would look the same, so the routes are tried once more.
        let Ok(from_loopback) = TcpStream::connect(webhook).await else { return Err(refusal) };
        match first_to_accept(&routes).await {
            Err(error) if is_refusal(&error) => {
                static WARNING: LazyLock<Occasional> = LazyLock::new(Occasional::default);
                if WARNING.is_due() {
                    tracing::warn!(
                        "only loopback can reach the webhook, so every caller looks like loopback to it: \
                         have it listen on every address"
                    );
                }
                Ok(from_loopback)
            }
            result => result,
        }
    }
}

fn is_refusal(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused
}

/// Each route is a source and a destination.
async fn first_to_accept(routes: &[(SocketAddr, SocketAddr)]) -> io::Result<TcpStream> {
    for &(from, to) in routes {
        match connect(from, to).await {
            Err(error) if is_refusal(&error) => {}
            result => return result,
        }
    }
    Err(rustix::io::Errno::CONNREFUSED.into())
}

async fn connect(mut from: SocketAddr, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = if from.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Otherwise each closed connection would keep its port from every other for a minute.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::IpBindAddressNoPort, &true);
    from.set_port(0);
    socket.bind(from)?;
    socket.connect(to).await
}

/// The kubelet has a node drop packets to loopback from other addresses. TCP would only wait, but UDP is told at once.
fn can_reach(mut from: SocketAddr, to: SocketAddr) -> bool {
    from.set_port(0);
    let send = || UdpSocket::bind(from)?.send_to(&[], to);
    from.is_ipv4() == to.is_ipv4() && !send().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// An address of this pod's, of the same IP family, that is not loopback.
fn own_address_like(other: SocketAddr) -> io::Result<Option<SocketAddr>> {
    let addresses = getifaddrs()?.filter_map(|interface| interface.address);
    let mut of_family = addresses.filter_map(|address| match other {
        SocketAddr::V4(_) => Some(SocketAddr::from(*address.as_sockaddr_in()?)),
        SocketAddr::V6(_) => Some(SocketAddr::from(*address.as_sockaddr_in6().filter(|it| it.scope_id() == 0)?)),
    });
    Ok(of_family.find(|address| !address.ip().is_loopback()))
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Socket, Type};

    use super::*;

    #[tokio::test]
    async fn the_last_good_address_outlives_a_failed_lookup() {
        let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = server.local_addr().unwrap().port();
        // A name with a NUL fails without a query.
        let mut addresses = Addresses::new(&Origin { tls: false, host: "\0".to_owned(), port });
        assert_eq!(addresses.connect(None).await.unwrap_err().blame, Blame::Shortage);
        addresses.refresh().await;
        assert_eq!(addresses.connect(None).await.unwrap_err().blame, Blame::Us);
        for host in ["127.0.0.1", "\0"] {
            addresses.name = Some((host.to_owned(), port));
            addresses.refresh().await;
            assert!(addresses.connect(None).await.is_ok());
        }
    }

    /// A listener whose queue is full leaves a SYN unanswered, and the kernel sends it again only after a second.
    #[tokio::test]
    async fn one_refusal_ends_the_dials_whose_syn_is_unanswered() {
        let server = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        server.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        server.listen(0).unwrap();
        let endpoint = Endpoint::new(server.local_addr().unwrap().as_socket().unwrap());
        let _queued = endpoint.connect(None).await.unwrap();
        let mut unanswered = std::pin::pin!(endpoint.connect(None));
        assert!(timeout(Duration::from_millis(10), &mut unanswered).await.is_err());
        drop(server);
        endpoint.connect(None).await.unwrap_err();
        tokio::time::pause();
        let ended = timeout(ATTEMPT_DELAY, unanswered).await.unwrap();
        assert_eq!(ended.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }
}
