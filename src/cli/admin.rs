//! Asks the failopen that listens on `FAILOPEN_ADMIN_ADDR`, from an image that has no shell and no curl.

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::Request;
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::TcpStream;

use super::process::{Failure, environment, runtime};
use crate::client::Connection;
use crate::config;
use crate::telemetry::admin::Status;

pub(super) fn status() -> Result<Status, Failure> {
    let admin = config::admin_address(&environment).map_err(Failure::Unusable)?;
    let address =
        SocketAddr::new(admin.ip.filter(|ip| !ip.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into()), admin.port);
    let status = runtime(1)?.block_on(async { tokio::time::timeout(Duration::from_secs(5), fetch(address)).await? });
    status
        .map_err(|error| Failure::failed(format!("cannot read the status at {address} (FAILOPEN_ADMIN_ADDR): {error}")))
}

/// `failopen drain`. No request may change anything, so the kernel decides who may send the signal.
pub(super) fn drain() -> Result<(), Failure> {
    let program = |process: &str| std::fs::read_link(format!("/proc/{process}/exe")).ok();
    // Through a forwarded port, the number is that of a process on another machine.
    let is_here = |pid: &Pid| program(&pid.as_raw_nonzero().to_string()).is_some_and(|it| Some(it) == program("self"));
    let pid = Pid::from_raw(status()?.pid.max(0)).filter(is_here);
    let pid = pid.ok_or_else(|| Failure::failed("that failopen is not in this container"))?;
    kill_process(pid, Signal::TERM).map_err(|error| Failure::failed(format!("cannot signal failopen: {error}")))
}

pub(crate) async fn fetch(address: SocketAddr) -> Result<Status, Box<dyn Error + Send + Sync>> {
    let mut connection = Connection::over(TcpStream::connect(address).await?, false, Default::default()).await?;
    let request = Request::get("/status").header("host", address.to_string()).body(String::new())?;
    let response = connection.send(request).await.map_err(|failure| failure.error)?;
    let body = Limited::new(response.into_body(), 4 << 20).collect().await?.to_bytes();
    let status = serde_json::from_slice::<Status>(&body).ok().filter(|status| !status.state.is_empty());
    status.ok_or_else(|| "what listens there is not failopen".into())
}
