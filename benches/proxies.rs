//! How the benchmarks start failopen, nginx and HAProxy in front of a webhook.

use std::process::{Command, Stdio};

use crate::support::http::Connection;
use crate::support::manifest::{inject, manifest, pod};
use crate::support::pki::Pair;
use crate::support::sidecar::{Process, Volume};
use crate::support::wait_until;

pub const SUITE: &str = "TLS_AES_128_GCM_SHA256";

/// Where a proxy listens, what it serves, and where the webhook is.
pub struct Place<'p> {
    pub port: u16,
    pub files: &'p Volume,
    pub webhook: u16,
}

/// A folder with a pair, under the names that HAProxy wants.
pub fn pair_folder(pair: &Pair) -> Volume {
    Volume::with(&[("tls.crt", &pair.cert), ("tls.crt.key", &pair.key)])
}

impl Place<'_> {
    pub fn nginx(&self) -> Command {
        let mut command = with_clean_environment("nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p", "."]);
        self.configure(command, "nginx.conf", include_str!("proxies/nginx.conf"))
    }

    pub fn haproxy(&self) -> Command {
        let mut command = with_clean_environment("haproxy");
        command.args(["-f", "haproxy.cfg"]);
        self.configure(command, "haproxy.cfg", include_str!("proxies/haproxy.cfg"))
    }

    /// With the default settings, under Ignore.
    pub fn failopen(&self, program: &str) -> Command {
        let mut command = with_clean_environment(program);
        command.env("FAILOPEN_POLICY", "Ignore").envs(self.settings());
        command
    }

    /// With what `inject --mark --events` writes for a stock operator, but for the addresses and the files.
    pub fn recommended(&self, program: &str, kubeconfig: &str) -> Command {
        let injected = pod(&inject(&manifest("operator"), &["--mark", "--events"]).stdout, "Deployment", "operator");
        let variables = injected["containers"][1]["env"].as_array().unwrap().iter();
        let mut command = with_clean_environment(program);
        command.envs(variables.filter_map(|it| it["name"].as_str().zip(it["value"].as_str()))).envs(self.settings());
        command.env("FAILOPEN_KUBECONFIG", kubeconfig).env("FAILOPEN_SERVICE", format!("default/hook:{}", self.port));
        command
    }

    fn settings(&self) -> [(&'static str, String); 4] {
        [
            ("FAILOPEN_UPSTREAM", format!("https://127.0.0.1:{}", self.webhook)),
            ("FAILOPEN_LISTEN_ADDR", format!("127.0.0.1:{}", self.port)),
            ("FAILOPEN_ADMIN_ADDR", "127.0.0.1:0".to_owned()),
            ("FAILOPEN_TLS_DIR", self.files.path("")),
        ]
    }

    fn configure(&self, mut command: Command, name: &str, template: &str) -> Command {
        let text = (template.replace("@PORT@", &self.port.to_string()).replace("@WEBHOOK@", &self.webhook.to_string()))
            .replace("@DIRECTORY@", &self.files.path(""))
            .replace("@SUITE@", SUITE);
        std::fs::write(self.files.file(name), text).unwrap();
        command.current_dir(self.files.path(""));
        command
    }
}

fn with_clean_environment(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

/// Returns once it answers a handshake on `port`.
pub fn start(command: &mut Command, port: u16) -> Process {
    let name = command.get_program().to_string_lossy().into_owned();
    let started = command.stderr(Stdio::null()).spawn();
    let mut process = Process(started.unwrap_or_else(|error| panic!("is {name} installed? {error}")));
    wait_until(&name, || {
        assert!(process.0.try_wait().unwrap().is_none(), "{name} did not start");
        Connection::tls(port).is_ok()
    });
    process
}
