//! Accepts connections, as many as there are descriptors for.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::lifecycle::{Counted, SHED_AFTER};
use super::{Proxy, connection, socket};

const RETRY: Duration = Duration::from_millis(2);

pub(super) async fn accept(listener: TcpListener, proxy: Arc<Proxy>) {
    loop {
        // Callers beyond the limit wait in the kernel's queue, while idle connections make room.
        let is_full = proxy.metrics.connections.get() >= socket::connection_limit() as i64;
        let accepted = if is_full {
            None
        } else if proxy.lifecycle.state().crowded {
            // The crowd is over once the queue has been empty for a while.
            timeout(SHED_AFTER, listener.accept()).await.ok()
        } else {
            Some(listener.accept().await)
        };
        if let Some(Ok((stream, _))) = accepted {
            tokio::spawn(connection::serve(stream, Counted::new(&proxy.metrics.connections), proxy.clone()));
            continue;
        }
        let crowded = is_full || matches!(accepted, Some(Err(error)) if socket::is_exhaustion(&error));
        if proxy.lifecycle.update(|state| state.crowded = crowded) && crowded {
            tracing::warn!("out of file descriptors: closing idle connections, and queueing new ones");
        }
        sleep(RETRY).await;
    }
}
