//! `failopen status`: `/status` for a person, in an image that has no shell and no curl.

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::Request;
use tokio::net::TcpStream;

use super::process::{Failure, environment, print, runtime};
use crate::client::Connection;
use crate::config;
use crate::telemetry::admin::Status;
use crate::telemetry::{Incident, Splicing};

pub(super) fn run() -> Result<(), Failure> {
    let admin = config::admin_address(&environment).map_err(Failure::Unusable)?;
    let address =
        SocketAddr::new(admin.ip.filter(|ip| !ip.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into()), admin.port);
    let status = runtime(1)?.block_on(async { tokio::time::timeout(Duration::from_secs(5), fetch(address)).await? });
    let status = status.map_err(|error| {
        Failure::failed(format!("cannot read the status at {address} (FAILOPEN_ADMIN_ADDR): {error}"))
    })?;
    print(render(&status).as_bytes())
}

async fn fetch(address: SocketAddr) -> Result<Status, Box<dyn Error + Send + Sync>> {
    let mut connection = Connection::over(TcpStream::connect(address).await?).await?;
    let response =
        connection.send(Request::get("/status").header("host", address.to_string()).body(String::new())?).await?;
    let body = Limited::new(response.into_body(), 4 << 20).collect().await?.to_bytes();
    let status = serde_json::from_slice::<Status>(&body).ok().filter(|status| !status.state.is_empty());
    status.ok_or_else(|| "what listens there is not failopen".into())
}

fn render(status: &Status) -> String {
    let reach = if status.webhook_unreachable { "; the webhook is unreachable" } else { "" };
    let mut lines = vec![format!("failopen {}: {}{reach}", status.version, status.state)];
    for Splicing { cause, open, total, advice } in &status.splicing {
        lines.extend([
            String::new(),
            format!("Spliced for {cause}: {open} open, {total} in all"),
            format!("  {advice}"),
        ]);
    }
    lines.extend([String::new(), "Settings".to_owned()]);
    for (name, value) in &status.settings {
        lines.extend(
            value
                .lines()
                .enumerate()
                .map(|(index, line)| format!("  {:30} {line}", if index == 0 { name } else { "" })),
        );
    }
    lines.push(String::new());
    lines.push(if status.faults.is_empty() { "No faults" } else { "Last faults, oldest first" }.to_owned());
    for Incident { time, path, outcome, reason, policy, rule, uid, operation, resource, namespace, name, message } in
        &status.faults
    {
        let object = if namespace.is_empty() { name.clone() } else { format!("{namespace}/{name}") };
        let by = rule.map_or_else(String::new, |index| format!(" by rule {index}"));
        lines.push(format!("  {time}  {outcome} ({reason}), policy {policy}{by}"));
        lines.push(format!("    {path}  {operation} {resource} {object}  uid {uid}"));
        lines.push(format!("    {message}"));
    }
    lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}
