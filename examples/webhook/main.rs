//! A webhook that misbehaves on request, for trying failopen in a cluster. See `deploy/kustomize`.

mod misbehave;

use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

/// Does what an object's `misbehave` label says: good-patch, bad-patch, duplicate-container, deny, hang or http-500.
#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "127.0.0.1:9443")]
    listen: SocketAddr,
    #[arg(long)]
    tls_cert: PathBuf,
    #[arg(long)]
    tls_key: PathBuf,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Arguments::parse();
    let acceptor = misbehave::acceptor(&arguments.tls_cert, &arguments.tls_key)?;
    let listener = tokio::net::TcpListener::bind(arguments.listen).await?;
    println!("listening on {}", listener.local_addr()?);
    // As many webhooks do, it stops at SIGTERM without a thought for its callers.
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        served = misbehave::serve(listener, acceptor) => match served? {},
        _ = terminate.recv() => Ok(()),
    }
}
