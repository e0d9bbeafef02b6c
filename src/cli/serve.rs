//! `failopen`: settings, then the log, then signals, then ports.

use tokio::signal::unix::SignalKind;

use super::process::{Failure, environment, listen, runtime, unknown_variables, warn};
use crate::sidecar::config::Settings;
use crate::sidecar::server::{Server, StartError};
use crate::sidecar::telemetry::log;

pub(super) fn run() -> Result<(), Failure> {
    let settings = Settings::parse(&environment).map_err(|errors| {
        unknown_variables().iter().for_each(|warning| warn(warning));
        Failure::Unusable(errors)
    })?;
    let _log = log::start(settings.log.clone(), settings.log_as_json);
    unknown_variables().iter().for_each(|warning| tracing::warn!("{warning}"));
    if !settings.upstream.tls && !settings.upstream.is_loopback() {
        tracing::warn!(
            "FAILOPEN_UPSTREAM is plain http beyond loopback: reviews, Secrets included, travel unencrypted"
        );
    }
    let runtime = runtime(settings.workers)?;
    let served = runtime.block_on(serve(settings));
    // A DNS lookup or a check may still be running, and nobody waits for its result.
    runtime.shutdown_background();
    served
}

async fn serve(settings: Settings) -> Result<(), Failure> {
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let mut interrupt_again = listen(SignalKind::interrupt())?;
    let server = Server::bind(settings).map_err(|error| match error {
        StartError::Settings(errors) => Failure::Unusable(errors),
        StartError::Listen(error) => Failure::failed(error),
    })?;
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    // A second Ctrl-C skips the drain.
    tokio::select! {
        () = server.run(stop) => {}
        _ = async { (interrupt_again.recv().await, interrupt_again.recv().await) } => {}
    }
    Ok(())
}
