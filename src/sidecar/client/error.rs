//! Why a call has no answer.

use std::borrow::Cow;
use std::error::Error;
use std::time::Duration;
use std::{fmt, io};

use rustix::io::Errno;
use tokio_rustls::rustls;

use super::socket;
use crate::verdict::{Fault, Reason, printable};

#[derive(Clone, Debug)]
pub(crate) struct CallError {
    pub blame: Blame,
    pub fault: Box<Fault>,
}

/// Whose fault it is. Only the webhook's own can become an allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    /// It refused the connection, hung up, or was silent until the deadline.
    Webhook,
    /// It is up, and will not speak TLS with us. It may well with the apiserver.
    Tls,
    /// `UPSTREAM_CA` does not vouch for its certificate.
    Untrusted,
    /// We have no descriptor or local port at the moment, or are still looking up its name for the first time.
    Shortage,
    /// Anything else, such as a name that we cannot resolve or an answer that we cannot parse.
    Us,
}

impl CallError {
    pub fn new(blame: Blame, reason: Reason, problem: impl Into<Cow<'static, str>>) -> Self {
        Self { blame, fault: Box::new(Fault::plain(reason, problem)) }
    }

    pub fn tls_refused(why: impl fmt::Display) -> Self {
        Self::explained(Blame::Tls, Reason::Unreachable, "the webhook will not speak TLS with failopen", why)
    }

    pub fn timed_out(wait: Duration) -> Self {
        Self::new(Blame::Webhook, Reason::Timeout, format!("the webhook did not answer within {wait:?}"))
    }

    pub fn cancelled() -> Self {
        Self::new(Blame::Us, Reason::Cancelled, "the request did not arrive whole")
    }

    pub(super) fn of_lookup(why: impl fmt::Display) -> Self {
        Self::explained(Blame::Us, Reason::Unreachable, "cannot resolve the webhook's name", why)
    }

    pub(super) fn of_connect(error: &io::Error) -> Self {
        match Errno::from_io_error(error) {
            // An eBPF balancer refuses a Service that has no backend with EPERM.
            Some(Errno::CONNREFUSED | Errno::CONNRESET | Errno::HOSTUNREACH | Errno::TIMEDOUT | Errno::PERM) => {
                Self::explained(Blame::Webhook, Reason::Unreachable, "the webhook is unreachable", error)
            }
            errno if matches!(errno, Some(Errno::ADDRNOTAVAIL | Errno::ADDRINUSE)) || socket::is_shortage(error) => {
                Self::explained(Blame::Shortage, Reason::Internal, "out of file descriptors or local ports", error)
            }
            _ => Self::explained(Blame::Us, Reason::Unreachable, "cannot connect to the webhook", error),
        }
    }

    pub(super) fn of_handshake(error: io::Error) -> Self {
        match tls_error(&error) {
            Some(error @ rustls::Error::InvalidCertificate(_)) => {
                Self::explained(Blame::Untrusted, Reason::Unreachable, "cannot verify the webhook's certificate", error)
            }
            Some(error) => Self::tls_refused(error),
            None => Self::explained(Blame::Webhook, Reason::Unreachable, "the webhook is unreachable", error),
        }
    }

    /// From waiting for an answer's head, or from reading its body.
    pub fn of_http(error: hyper::Error) -> Self {
        let cause = std::iter::successors(error.source(), |&cause| cause.source()).find_map(<dyn Error>::downcast_ref);
        let is_malformed =
            |cause: &io::Error| matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput);
        match cause.and_then(tls_error) {
            Some(alert @ rustls::Error::AlertReceived(_)) => Self::tls_refused(alert),
            _ if error.is_user() => Self::cancelled(),
            _ if error.is_parse() || cause.is_some_and(is_malformed) => {
                Self::new(Blame::Us, Reason::Hangup, "cannot read the webhook's answer as HTTP")
            }
            _ => Self::new(Blame::Webhook, Reason::Hangup, "the webhook closed the connection without a whole answer"),
        }
    }

    fn explained(blame: Blame, reason: Reason, problem: &str, why: impl fmt::Display) -> Self {
        Self::new(blame, reason, format!("{problem}: {}", printable(&why.to_string(), 140)))
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.fault.problem)
    }
}

impl Error for CallError {}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_webhooks_own_failures_are_blamed_on_it() {
        for (errno, blame) in [
            (Errno::CONNREFUSED, Blame::Webhook),
            (Errno::HOSTUNREACH, Blame::Webhook),
            (Errno::ADDRNOTAVAIL, Blame::Shortage),
            (Errno::MFILE, Blame::Shortage),
            (Errno::NOBUFS, Blame::Shortage),
            (Errno::PERM, Blame::Webhook),
            (Errno::NETUNREACH, Blame::Us),
        ] {
            assert_eq!(CallError::of_connect(&errno.into()).blame, blame, "{errno}");
        }
    }
}
