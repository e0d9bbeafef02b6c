//! Why connections are spliced: the counter, the warning and the lines in `/status`.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use serde::{Deserialize, Serialize};

use super::log::Occasional;
use super::metrics::{Counted, Metrics};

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
                "the webhook presents a certificate that failopen lacks or cannot verify: splicing TCP to it, unjudged. \
                 A mounted Secret catches up within two minutes; if this lasts, failopen has the wrong one"
            }
            Self::TlsRefused => {
                "the webhook or a caller will not speak TLS with failopen: splicing TCP, unjudged. \
                 If the webhook wants a client certificate, set FAILOPEN_CLIENT_CA, FAILOPEN_UPSTREAM_CERT and \
                 FAILOPEN_UPSTREAM_KEY; otherwise let both offer TLS 1.2 or later with an AEAD cipher"
            }
            Self::ConnectionLimit => {
                "at FAILOPEN_MAX_CONNECTIONS: splicing new connections to the webhook, unjudged. \
                 Raise it and the memory limit, or add replicas"
            }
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

pub(crate) struct Splices([CauseMetrics; Cause::ALL.len()]);

struct CauseMetrics {
    cause: Cause,
    open: Gauge,
    total: Counter,
    warning: Occasional,
}

impl Splices {
    pub fn new(metrics: &Metrics) -> Self {
        Self(Cause::ALL.map(|cause| {
            let total = metrics.spliced.get_or_create_owned(&[("cause", cause.label())]);
            CauseMetrics {
                cause,
                open: metrics.open_splices.get_or_create_owned(&[("cause", cause.label())]),
                total,
                warning: Occasional::default(),
            }
        }))
    }

    pub fn open(&self, cause: Cause) -> Option<Counted<'_>> {
        let tally = self.0.iter().find(|tally| tally.cause == cause)?;
        tally.total.inc();
        if tally.warning.is_due() {
            tracing::warn!(cause = cause.label(), "{}", cause.advice());
        }
        Some(Counted::new(&tally.open))
    }

    /// Each cause that has spliced a connection.
    pub fn report(&self) -> Vec<Splicing> {
        let report = |CauseMetrics { cause, open, total, .. }: &CauseMetrics| Splicing {
            cause: cause.label().to_owned(),
            open: open.get(),
            total: total.get(),
            advice: cause.advice().to_owned(),
        };
        self.0.iter().map(report).filter(|splicing| splicing.total > 0).collect()
    }
}
