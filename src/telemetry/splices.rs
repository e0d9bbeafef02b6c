//! Why connections are spliced: the counter, the warning and the lines in `/status`.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use serde::{Deserialize, Serialize};

use super::log::Occasional;
use super::metrics::Metrics;
use crate::tls::Lack;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    NoCertificate,
    NewerCertificate,
    TlsRefused,
    ConnectionLimit,
}

impl Cause {
    const ALL: [Self; 4] = [Self::NoCertificate, Self::NewerCertificate, Self::TlsRefused, Self::ConnectionLimit];

    fn label(self) -> &'static str {
        match self {
            Self::NoCertificate => "no_certificate",
            Self::NewerCertificate => "newer_certificate",
            Self::TlsRefused => "tls_refused",
            Self::ConnectionLimit => "connection_limit",
        }
    }

    pub fn advice(self) -> &'static str {
        match self {
            Self::NoCertificate => {
                "no certificate yet: splicing TCP to the webhook, unjudged. \
                 If this lasts, check that failopen can read the webhook's certificate and key"
            }
            Self::NewerCertificate => {
                "the webhook presents a certificate that failopen lacks: splicing TCP to it, unjudged. \
                 A mounted Secret catches up within two minutes; if this lasts, failopen has the wrong one"
            }
            Self::TlsRefused => {
                "the webhook will not speak TLS with failopen: splicing TCP to it, unjudged. \
                 If it wants a client certificate, set FAILOPEN_CLIENT_CA, FAILOPEN_UPSTREAM_CERT and \
                 FAILOPEN_UPSTREAM_KEY; otherwise let it offer TLS 1.2 or later with an AEAD cipher"
            }
            Self::ConnectionLimit => {
                "at FAILOPEN_MAX_CONNECTIONS: closing idle connections, and splicing new ones to the webhook, \
                 unjudged. Raise it and the memory limit, or add replicas"
            }
        }
    }
}

impl From<Lack> for Cause {
    fn from(lack: Lack) -> Self {
        match lack {
            Lack::NoCertificate => Self::NoCertificate,
            Lack::NewerCertificate => Self::NewerCertificate,
        }
    }
}

/// One cause, in `/status`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Splicing {
    pub cause: String,
    pub open: i64,
    pub total: u64,
    pub advice: String,
}

pub(crate) struct Splices([Tally; Cause::ALL.len()]);

struct Tally {
    cause: Cause,
    open: Gauge,
    total: Counter,
    warning: Occasional,
}

/// A spliced connection.
pub(crate) struct Open<'a>(&'a Tally);

impl Splices {
    pub fn new(metrics: &Metrics) -> Self {
        Self(Cause::ALL.map(|cause| {
            let total = metrics.spliced.get_or_create_owned(&[("cause", cause.label())]);
            Tally {
                cause,
                open: metrics.open_splices.get_or_create_owned(&[("cause", cause.label())]),
                total,
                warning: Occasional::default(),
            }
        }))
    }

    pub fn open(&self, cause: Cause) -> Option<Open<'_>> {
        let tally = self.0.iter().find(|tally| tally.cause == cause)?;
        tally.open.inc();
        tally.total.inc();
        if tally.warning.is_due() {
            tracing::warn!(cause = cause.label(), "{}", cause.advice());
        }
        Some(Open(tally))
    }

    /// Each cause that has spliced a connection.
    pub fn report(&self) -> Vec<Splicing> {
        let report = |Tally { cause, open, total, .. }: &Tally| Splicing {
            cause: cause.label().to_owned(),
            open: open.get(),
            total: total.get(),
            advice: cause.advice().to_owned(),
        };
        self.0.iter().map(report).filter(|splicing| splicing.total > 0).collect()
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.open.dec();
    }
}
