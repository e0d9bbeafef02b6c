//! The settings that name TLS files.

use std::path::PathBuf;

use tokio_rustls::rustls::pki_types::ServerName;

use super::reader::Reader;
use super::values::Origin;

#[derive(Clone, Debug)]
pub(crate) struct TlsFiles {
    pub serving: ServingFiles,
    pub client_ca: Option<PathBuf>,
    pub upstream_ca: Option<PathBuf>,
    /// The name to verify the webhook by.
    pub upstream_name: ServerName<'static>,
    /// `UPSTREAM_SERVER_NAME` is set, and so is sent in place of the name that the caller asked for.
    pub sends_upstream_name: bool,
    pub upstream_pair: Option<Pair>,
}

#[derive(Clone, Debug)]
pub(crate) enum ServingFiles {
    Pair(Pair),
    /// `TLS_DIR` and `TLS_CA_DIR`, of which at least one is set.
    Folders {
        leaves: Option<PathBuf>,
        issuers: Option<PathBuf>,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Pair {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl TlsFiles {
    pub(super) fn read(reader: &mut Reader<'_>, upstream: Option<&Origin>) -> Option<Self> {
        let serving = ServingFiles::read(reader, upstream);
        let [client_ca, upstream_ca, upstream_cert, upstream_key] =
            ["CLIENT_CA", "UPSTREAM_CA", "UPSTREAM_CERT", "UPSTREAM_KEY"]
                .map(|name| reader.text(name).map(PathBuf::from));
        let server_name =
            |text: &str| ServerName::try_from(text.to_lowercase()).map_err(|_| format!("{text:?} is not a host name"));
        let given_name = reader.get("UPSTREAM_SERVER_NAME", server_name);

        match (&upstream_cert, &upstream_key) {
            (Some(_), None) => reader.error("UPSTREAM_KEY", "is required with FAILOPEN_UPSTREAM_CERT"),
            (None, Some(_)) => reader.error("UPSTREAM_CERT", "is required with FAILOPEN_UPSTREAM_KEY"),
            _ => {}
        }
        if upstream_cert.is_some() && client_ca.is_none() {
            reader.error("UPSTREAM_CERT", "needs FAILOPEN_CLIENT_CA, or anyone could borrow the certificate");
        }
        let upstream = upstream?;
        if upstream.tls && upstream_ca.is_none() && !upstream.is_loopback() {
            reader.error("UPSTREAM_CA", "is required when FAILOPEN_UPSTREAM is https and not on loopback");
        }
        if !upstream.tls && (upstream_ca.is_some() || upstream_cert.is_some()) {
            reader.error(
                "UPSTREAM",
                "must be https for FAILOPEN_UPSTREAM_CA or FAILOPEN_UPSTREAM_CERT to have an effect",
            );
        }
        let sends_upstream_name = given_name.is_some();
        let upstream_name = given_name.map_or_else(|| server_name(&upstream.host), Ok);
        let upstream_name = upstream_name.map_err(|error| reader.error("UPSTREAM", &error)).ok()?;
        let upstream_pair = upstream_cert.zip(upstream_key).map(|(cert, key)| Pair { cert, key });
        Some(Self { serving: serving?, client_ca, upstream_ca, upstream_name, sends_upstream_name, upstream_pair })
    }
}

impl ServingFiles {
    fn read(reader: &mut Reader<'_>, upstream: Option<&Origin>) -> Option<Self> {
        let [leaves, issuers] = ["TLS_DIR", "TLS_CA_DIR"].map(|name| reader.text(name).map(PathBuf::from));
        if leaves.is_none() && issuers.is_none() {
            let [cert, key] = ["TLS_CERT", "TLS_KEY"].map(|name| reader.required(name, |text| Ok(PathBuf::from(text))));
            return Some(Self::Pair(Pair { cert: cert?, key: key? }));
        }
        if reader.text("TLS_CERT").or(reader.text("TLS_KEY")).is_some() {
            let name = if leaves.is_some() { "TLS_DIR" } else { "TLS_CA_DIR" };
            reader.error(name, "replaces FAILOPEN_TLS_CERT and FAILOPEN_TLS_KEY: set one or the other");
        }
        if issuers.is_some() && upstream.is_some_and(|upstream| !upstream.tls) {
            reader.error("TLS_CA_DIR", "needs an https FAILOPEN_UPSTREAM, whose certificate gives the names to sign");
        }
        Some(Self::Folders { leaves, issuers })
    }
}
