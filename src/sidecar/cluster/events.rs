//! Sends the queued Events, one at a time. This is the only thing that failopen writes to a cluster.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use kube::api::{Patch, PatchParams, PostParams};
use serde::de::IgnoredAny;
use tokio::time::{sleep, timeout};

use super::connect::{ClusterError, Connector, without_secrets};
use super::watched::{MAX_BACKOFF, MIN_BACKOFF};
use crate::policy::deadline::REQUEST_TIMEOUT;
use crate::sidecar::telemetry::{Event, Events, Metrics, Occasional};

/// Five Events a second, which is the rate that a Kubernetes client keeps to by default.
const INTERVAL: Duration = Duration::from_millis(200);

enum WriteError {
    /// The same Event would be refused again: the role is missing, say, or the namespace is gone.
    Refused(ClusterError),
    Transient(ClusterError),
}

pub(super) async fn send(events: Arc<Events>, connector: Arc<Connector>, metrics: Arc<Metrics>) {
    let [sent, failed] = ["sent", "failed"].map(|result| metrics.events.get_or_create_owned(&[("result", result)]));
    let (mut pause, warning) = (INTERVAL, Occasional::default());
    loop {
        let event = events.next().await;
        let written = timeout(REQUEST_TIMEOUT, write(&connector, &event)).await;
        let written = written.unwrap_or_else(|_| Err(WriteError::Transient("the apiserver did not answer".into())));
        if matches!(written, Err(WriteError::Transient(_))) {
            connector.forget();
            pause = (2 * pause).clamp(MIN_BACKOFF, MAX_BACKOFF);
        } else {
            events.settle(&event);
            pause = INTERVAL;
        }
        match written {
            Ok(()) => _ = sent.inc(),
            Err(WriteError::Refused(error) | WriteError::Transient(error)) => {
                failed.inc();
                if warning.is_due() {
                    tracing::warn!(namespace = event.namespace, error = error.to_string(), "cannot write an Event");
                }
            }
        }
        sleep(pause).await;
    }
}

/// An update comes first, since only the apiserver knows whether an earlier write arrived, or has expired since.
async fn write(connector: &Connector, Event { namespace, name, body, .. }: &Event) -> Result<(), WriteError> {
    let client = connector.client().await.map_err(WriteError::Transient)?;
    let collection = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/events"));
    let send =
        async |request: Result<_, _>| client.request::<IgnoredAny>(request.map_err(kube::Error::BuildRequest)?).await;
    let written = match send(collection.patch(name, &PatchParams::default(), &Patch::Merge(body))).await {
        Err(kube::Error::Api(status)) if status.code == StatusCode::NOT_FOUND => {
            send(collection.create(&PostParams::default(), body.to_string().into())).await
        }
        updated => updated,
    };
    written.map(drop).map_err(|error| match error {
        // The message is left out, since a webhook that refuses the Event may have written it.
        kube::Error::Api(status) => {
            let error = format!("the apiserver answered {}", status.code).into();
            if matches!(status.code, 401 | 409 | 429 | 500..) {
                WriteError::Transient(error)
            } else {
                WriteError::Refused(error)
            }
        }
        error => WriteError::Transient(without_secrets(error)),
    })
}
