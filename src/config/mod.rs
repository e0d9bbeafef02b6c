//! A lookup function in; typed settings, or every mistake, out. No file is read here.

mod reader;
pub(crate) mod table;
pub(crate) mod values;

use std::path::PathBuf;
use std::time::Duration;

use tokio_rustls::rustls::pki_types::ServerName;
use tracing_subscriber::filter::Targets;

use crate::policy::deadline::Deadline;
use crate::policy::{Codes, Judge, Policy, Rules};
use crate::verdict::Checks;
use reader::{Lookup, Reader};
use table::{PREFIX, SETTINGS};
use values::{Listen, Origin};

/// The TLS and HTTP buffers of one connection. A caller has two: its own, and one to the webhook.
pub(crate) const CONNECTION_BYTES: usize = 40 << 10;

pub(crate) struct Settings {
    pub judging: Judging,
    pub upstream: Origin,
    pub tls: TlsFiles,
    pub listen: Listen,
    pub admin: Listen,
    pub deadline: Deadline,
    pub shutdown_delay: Duration,
    pub shutdown_timeout: Duration,
    pub max_body: usize,
    pub max_buffered: usize,
    pub max_connections: usize,
    pub workers: usize,
    pub log: Targets,
    pub log_as_json: bool,
    /// Each variable that has a value, defaults included.
    pub effective: Vec<(String, String)>,
}

/// The settings that `failopen check` shares with the server.
pub(crate) struct Judging {
    pub judge: Judge,
    pub kubeconfig: Option<Kubeconfig>,
}

#[derive(Clone, Debug)]
pub(crate) enum Kubeconfig {
    InCluster,
    File(PathBuf),
}

#[derive(Clone, Debug)]
pub(crate) struct TlsFiles {
    pub serving: Pair,
    pub client_ca: Option<PathBuf>,
    pub upstream_ca: Option<PathBuf>,
    /// The name to verify the webhook by.
    pub upstream_name: ServerName<'static>,
    /// That name was set, and so is sent in place of the caller's.
    pub sends_upstream_name: bool,
    pub upstream_pair: Option<Pair>,
}

#[derive(Clone, Debug)]
pub(crate) struct Pair {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Settings {
    pub fn parse(lookup: Lookup<'_>) -> Result<Self, Vec<String>> {
        Reader::run(lookup, Self::read)
    }

    /// A splice would skip `CLIENT_CA`, and would bring TLS to a webhook that speaks none.
    pub fn may_splice(&self) -> bool {
        self.upstream.tls && self.tls.client_ca.is_none()
    }

    /// The most that the process holds, in bytes, as `docs/reliability.md` derives it.
    pub fn memory_bound(&self) -> usize {
        const BASE: usize = 16 << 20;
        self.max_buffered.saturating_add(BASE + 2 * CONNECTION_BYTES * self.max_connections)
    }

    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let upstream = reader.required("UPSTREAM", Origin::parse);
        let tls = TlsFiles::read(reader, upstream.as_ref());
        let judging = Judging::read(reader);
        let (listen, admin) = (reader.get("LISTEN_ADDR", Listen::parse), reader.get("ADMIN_ADDR", Listen::parse));
        let cap = reader.get("TIMEOUT", values::duration).filter(|cap| !cap.is_zero());
        let margin = reader.get("TIMEOUT_MARGIN", values::duration);
        let shutdown_delay = reader.get("SHUTDOWN_DELAY", values::duration);
        let shutdown_timeout = reader.get("SHUTDOWN_TIMEOUT", values::duration);
        let (max_body, max_buffered) = (reader.get("MAX_BODY", values::size), reader.get("MAX_BUFFERED", values::size));
        let max_connections = reader.get("MAX_CONNECTIONS", |text| values::count(text, 1_000_000));
        let workers = reader.get("WORKERS", |text| values::count(text, 256));
        let workers =
            workers.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(2)));
        let log = reader.get("LOG", values::log_filter);
        let log_as_json = reader.choice("LOG_FORMAT", &[("json", true), ("text", false)]);

        if listen.zip(admin).is_some_and(|(listen, admin)| listen.covers(admin.ip, admin.port)) {
            reader.error("ADMIN_ADDR", "must differ from FAILOPEN_LISTEN_ADDR");
        }
        if let Some(upstream) = upstream.as_ref().filter(|upstream| upstream.is_loopback())
            && [listen, admin].iter().flatten().any(|own| own.covers(upstream.host.parse().ok(), upstream.port))
        {
            reader.error("UPSTREAM", "is a port of failopen's own; it must be the webhook's");
        }
        let effective = SETTINGS.iter().filter_map(|setting| {
            let value = if setting.name == "WORKERS" { workers.to_string() } else { reader.text(setting.name)? };
            Some((format!("{PREFIX}{}", setting.name), value))
        });
        Some(Self {
            effective: effective.collect(),
            judging: judging?,
            upstream: upstream?,
            tls: tls?,
            listen: listen?,
            admin: admin?,
            deadline: Deadline { cap, margin },
            shutdown_delay: shutdown_delay?,
            shutdown_timeout: shutdown_timeout?,
            max_body: max_body?,
            max_buffered: max_buffered?,
            max_connections: max_connections?,
            workers,
            log: log?,
            log_as_json: log_as_json?,
        })
    }
}

/// The one setting that `failopen status` needs.
pub(crate) fn admin_address(lookup: Lookup<'_>) -> Result<Listen, Vec<String>> {
    Reader::run(lookup, |reader| reader.get("ADMIN_ADDR", Listen::parse))
}

impl Judging {
    pub fn parse(lookup: Lookup<'_>) -> Result<Self, Vec<String>> {
        Reader::run(lookup, Self::read)
    }

    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let default = reader.get("POLICY", Policy::parse);
        // Untrimmed, since the first line of an indented list must keep its indentation.
        let rules = Rules::parse(&reader.given("RULES").unwrap_or_default());
        let rules = rules.map_err(|errors| errors.iter().for_each(|error| reader.error("RULES", error))).ok();
        let error_codes = reader.get("ERROR_CODES", Codes::parse).unwrap_or_default();
        let levels = [("apply", Checks::Apply), ("decode", Checks::Decode), ("validate", Checks::Validate)];
        let checks = reader.choice("CHECKS", &levels);
        let repair = reader.get("REPAIR", values::boolean);
        let kubeconfig = reader.text("KUBECONFIG").map(|text| {
            if text.eq_ignore_ascii_case("in-cluster") { Kubeconfig::InCluster } else { Kubeconfig::File(text.into()) }
        });
        let (rules, cluster) = (rules?.into(), None);
        let judge = Judge { default: default?, error_codes, rules, checks: checks?, repair: repair?, cluster };
        Some(Self { judge, kubeconfig })
    }
}

impl TlsFiles {
    fn read(reader: &mut Reader<'_>, upstream: Option<&Origin>) -> Option<Self> {
        let [cert, key] = ["TLS_CERT", "TLS_KEY"].map(|name| reader.required(name, |text| Ok(PathBuf::from(text))));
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
        Some(Self {
            serving: Pair { cert: cert?, key: key? },
            client_ca,
            upstream_ca,
            upstream_name,
            sends_upstream_name,
            upstream_pair,
        })
    }
}
