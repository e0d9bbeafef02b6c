//! Asks the failopen that listens on `FAILOPEN_ADMIN_ADDR`, from an image that has no shell and no curl.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use hyper::StatusCode;
use rustix::process::{Pid, Signal, kill_process};

use super::process::{Failure, environment, runtime};
use crate::sidecar::client::admin::{AdminError, get};
use crate::sidecar::config;
use crate::sidecar::telemetry::admin::{DIAL, PRIVATE, Status};

const NOT_FAILOPEN: &str = "what listens there is not failopen";

pub(super) fn status() -> Result<Status, Failure> {
    ask(fetch)
}

/// Has the server dial its webhook. The inner error says why that failed.
pub(super) fn dial() -> Result<Result<(), String>, Failure> {
    ask(async |address| match get(address, DIAL).await? {
        (StatusCode::OK, body) if body == "ok\n" => Ok(Ok(())),
        (StatusCode::SERVICE_UNAVAILABLE, why) => Ok(Err(String::from_utf8_lossy(&why).trim_end().to_owned())),
        _ => Err(NOT_FAILOPEN.into()),
    })
}

fn ask<T>(request: impl AsyncFnOnce(SocketAddr) -> Result<T, AdminError>) -> Result<T, Failure> {
    let admin = config::admin_address(&environment).map_err(Failure::Unusable)?;
    let address =
        SocketAddr::new(admin.ip.filter(|ip| !ip.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into()), admin.port);
    let answer = runtime(1)?.block_on(async { tokio::time::timeout(Duration::from_secs(5), request(address)).await? });
    answer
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

pub(crate) async fn fetch(address: SocketAddr) -> Result<Status, AdminError> {
    let (code, body) = get(address, "/status").await?;
    if code == StatusCode::FORBIDDEN && body == PRIVATE {
        return Err(PRIVATE.trim_end().into());
    }
    let status = serde_json::from_slice::<Status>(&body).ok().filter(Status::is_whole);
    status.ok_or_else(|| NOT_FAILOPEN.into())
}
