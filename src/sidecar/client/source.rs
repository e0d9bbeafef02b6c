//! The address from which a webhook on loopback is dialled. It may trust loopback, so it must see a loopback peer only
//! if the caller was one.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::LazyLock;

use nix::ifaddrs::getifaddrs;
use tokio::net::{TcpSocket, TcpStream};

use crate::sidecar::telemetry::Occasional;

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
