//! Plain TCP to the webhook, for as long as we have no certificate to answer with.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::{Proxy, dial};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(1);

pub(super) async fn splice(mut caller: TcpStream, proxy: &Proxy) {
    let Ok(Ok(mut webhook)) = timeout(CONNECT_TIMEOUT, dial::tcp(&proxy.settings.upstream)).await else {
        return tracing::debug!("closed a connection: the webhook cannot be reached to splice it");
    };
    // The bytes are encrypted, so the only sign that no call is in flight is that the caller did not speak last.
    let last = Mutex::new((Instant::now(), false));
    let note = |by_caller: bool| {
        proxy.lifecycle.note_activity();
        *last.lock().unwrap_or_else(PoisonError::into_inner) = (Instant::now(), by_caller);
    };
    let retire = async {
        loop {
            sleep(IDLE / 10).await;
            let (at, by_caller) = *last.lock().unwrap_or_else(PoisonError::into_inner);
            let is_over = proxy.certificates.current().is_some() || proxy.lifecycle.state().sheds();
            if is_over && !by_caller && at.elapsed() >= IDLE {
                return;
            }
        }
    };
    let ((from_caller, to_caller), (from_webhook, to_webhook)) = (caller.split(), webhook.split());
    let requests = async {
        // A caller that has finished sending may still be waiting for its answer.
        if relay(from_caller, to_webhook, || note(true)).await.is_ok() {
            sleep(crate::policy::deadline::LONGEST_TIMEOUT).await;
        }
    };
    tokio::select! {
        () = requests => {}
        _ = relay(from_webhook, to_caller, || note(false)) => {}
        () = retire => {}
    }
}

async fn relay(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    note: impl Fn(),
) -> std::io::Result<()> {
    let mut buffer = Vec::with_capacity(16 * 1024);
    while from.read_buf(&mut buffer).await? > 0 {
        note();
        to.write_all(&buffer).await?;
        buffer.clear();
    }
    to.shutdown().await
}
