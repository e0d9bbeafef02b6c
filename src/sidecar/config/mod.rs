//! A lookup function in; typed settings, or every mistake, out. No file is read here.

pub(crate) mod table;
pub(crate) mod values;

use std::path::PathBuf;
use std::time::Duration;

use tokio_rustls::rustls::pki_types::ServerName;
use tracing_subscriber::filter::Targets;

use crate::policy::deadline::Deadline;
use crate::policy::{Codes, Errors, Judge, Policy, Rules, duration};
use crate::verdict::{Checks, Forbidden, Hazard, Keep};
use table::{PREFIX, SETTINGS};
pub(crate) use values::ServiceName;
use values::{Listen, Origin};

/// The TLS and HTTP buffers of a caller's connection and of its connection to the webhook.
pub(crate) const CONNECTION_BYTES: usize = 80 << 10;

/// Where a container has its service account's token.
pub(crate) const TOKEN_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub(crate) struct Settings {
    pub judging: Judging,
    pub upstream: Origin,
    pub tls: TlsFiles,
    pub listen: Listen,
    pub admin: Listen,
    /// `STATUS=loopback`.
    pub is_status_private: bool,
    pub has_events: bool,
    pub deadline: Deadline,
    pub shutdown_delay: Duration,
    pub shutdown_timeout: Duration,
    /// The admin port of another failopen in this pod, whose drain is waited for after our own.
    pub shutdown_after: Option<u16>,
    pub max_body: usize,
    pub max_buffered: usize,
    pub max_connections: usize,
    pub capture_folder: Option<PathBuf>,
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
    pub service: Option<ServiceName>,
    pub rules_file: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub(crate) enum Kubeconfig {
    InCluster,
    File(PathBuf),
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
        self.max_buffered.saturating_add(BASE + CONNECTION_BYTES * self.max_connections)
    }

    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let upstream = reader.required("UPSTREAM", Origin::parse);
        let tls = TlsFiles::read(reader, upstream.as_ref());
        let judging = Judging::read(reader);
        let (listen, admin) = (reader.get("LISTEN_ADDR", Listen::parse), reader.get("ADMIN_ADDR", Listen::parse));
        let cap = reader.get("TIMEOUT", duration::parse).filter(|cap| !cap.is_zero());
        let margin = reader.get("TIMEOUT_MARGIN", duration::parse);
        let shutdown_delay = reader.get("SHUTDOWN_DELAY", duration::parse);
        let shutdown_timeout = reader.get("SHUTDOWN_TIMEOUT", duration::parse);
        let shutdown_after = reader.get("SHUTDOWN_AFTER", values::port);
        let (max_body, max_buffered) = (reader.get("MAX_BODY", values::size), reader.get("MAX_BUFFERED", values::size));
        let max_connections = reader.get("MAX_CONNECTIONS", |text| values::count(text, 1_000_000));
        let workers = reader.get("WORKERS", |text| values::count(text, 256));
        let log = reader.get("LOG", values::log_filter);
        let log_as_json = reader.choice("LOG_FORMAT", &[("json", true), ("text", false)]);
        let is_status_private = reader.choice("STATUS", &[("anyone", false), ("loopback", true)]);
        let has_events = reader.get("EVENTS", values::boolean);

        if has_events == Some(true) && reader.text("KUBECONFIG").is_none() {
            reader.error("EVENTS", "needs FAILOPEN_KUBECONFIG");
        }
        let is_off_loopback = admin.and_then(|it| it.ip).is_some_and(|ip| !ip.is_unspecified() && !ip.is_loopback());
        if is_status_private == Some(true) && is_off_loopback && reader.given("STATUS").is_some() {
            reader.error("STATUS", "is loopback, and FAILOPEN_ADMIN_ADDR does not listen there");
        }
        check_ports(reader, [listen, admin], upstream.as_ref(), shutdown_after);
        let effective = SETTINGS
            .iter()
            .filter_map(|setting| Some((format!("{PREFIX}{}", setting.name), reader.text(setting.name)?)));
        Some(Self {
            effective: effective.collect(),
            judging: judging?,
            upstream: upstream?,
            tls: tls?,
            listen: listen?,
            admin: admin?,
            is_status_private: is_status_private?,
            has_events: has_events?,
            deadline: Deadline { cap, margin },
            shutdown_delay: shutdown_delay?,
            shutdown_timeout: shutdown_timeout?,
            shutdown_after,
            max_body: max_body?,
            max_buffered: max_buffered?,
            max_connections: max_connections?,
            capture_folder: reader.text("CAPTURE_DIR").map(PathBuf::from),
            workers: workers?,
            log: log?,
            log_as_json: log_as_json?,
        })
    }
}

/// No setting may lead back to one of our own two ports.
fn check_ports(
    reader: &mut Reader<'_>,
    [listen, admin]: [Option<Listen>; 2],
    upstream: Option<&Origin>,
    shutdown_after: Option<u16>,
) {
    if listen.zip(admin).is_some_and(|(listen, admin)| listen.covers(admin.ip, admin.port)) {
        reader.error("ADMIN_ADDR", "must differ from FAILOPEN_LISTEN_ADDR");
    }
    if admin.is_some_and(|admin| Some(admin.port) == shutdown_after) {
        reader.error("SHUTDOWN_AFTER", "is this failopen's own admin port; it must be another's");
    }
    if let Some(upstream) = upstream.filter(|upstream| upstream.is_loopback())
        && [listen, admin].iter().flatten().any(|own| own.covers(upstream.host.parse().ok(), upstream.port))
    {
        reader.error("UPSTREAM", "is a port of failopen's own; it must be the webhook's");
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
        let codes = reader.get("ERROR_CODES", Codes::parse).unwrap_or_default();
        let errors = Errors { codes, messages: reader.get("ERROR_MESSAGES", Errors::parse_messages) };
        let checks = reader.get("CHECKS", Checks::parse);
        let forbidden = Forbidden {
            keep: reader.get("KEEP", Keep::parse).unwrap_or_default(),
            hazards: reader.get("DROP_HAZARDS", Hazard::parse_list).unwrap_or_default(),
        };
        let service = reader.get("SERVICE", ServiceName::parse_in_full);
        let repair = reader.get("REPAIR", values::boolean);
        let kubeconfig = reader.text("KUBECONFIG").map(|text| {
            if text.eq_ignore_ascii_case("in-cluster") { Kubeconfig::InCluster } else { Kubeconfig::File(text.into()) }
        });
        let (rules, cluster) = (rules?.into(), None);
        let judge = Judge {
            default: default?,
            errors,
            rules,
            file_rules: Default::default(),
            checks: checks?,
            forbidden,
            repair: repair?,
            cluster,
        };
        if kubeconfig.is_none() && judge.may_admit() {
            reader.error("CHECKS", "admit, here or in a rule, needs FAILOPEN_KUBECONFIG");
        }
        if kubeconfig.is_none() && service.is_some() {
            reader.error("SERVICE", "needs FAILOPEN_KUBECONFIG");
        }
        Some(Self { judge, kubeconfig, service, rules_file: reader.text("RULES_FILE").map(PathBuf::from) })
    }
}

// The settings that name TLS files.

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
    fn read(reader: &mut Reader<'_>, upstream: Option<&Origin>) -> Option<Self> {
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

// Reads variables by their short names, and collects the mistakes.

/// Gives the value of a variable, by its full name.
pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

struct Reader<'a> {
    lookup: Lookup<'a>,
    errors: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn run<T>(lookup: Lookup<'a>, read: impl FnOnce(&mut Self) -> Option<T>) -> Result<T, Vec<String>> {
        let mut reader = Self { lookup, errors: Vec::new() };
        read(&mut reader).filter(|_| reader.errors.is_empty()).ok_or(reader.errors)
    }

    pub fn given(&self, name: &str) -> Option<String> {
        (self.lookup)(&format!("{PREFIX}{name}")).filter(|text| !text.trim().is_empty())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        let default = SETTINGS.iter().find(|setting| setting.name == name).map(|setting| setting.default);
        self.given(name).as_deref().map(str::trim).or(default).filter(|text| !text.is_empty()).map(str::to_owned)
    }

    pub fn get<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        parse(&self.text(name)?).map_err(|error| self.error(name, &error)).ok()
    }

    pub fn required<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        if self.text(name).is_none() {
            self.error(name, "is required");
        }
        self.get(name, parse)
    }

    pub fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Option<T> {
        self.get(name, |text| {
            let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value);
            let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
            chosen.ok_or_else(|| format!("{text:?} is not one of {}", words.join(", ")))
        })
    }

    pub fn error(&mut self, name: &str, problem: &str) {
        self.errors.push(format!("{PREFIX}{name}: {problem}"));
    }
}
