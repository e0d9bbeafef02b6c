//! A control plane on loopback, and webhook registrations in it.

use std::fs::File;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::http::{Connection, Message};
use crate::support::sidecar::{Output, Process, Volume, succeed};
use crate::support::{free_port, kubeconfig, pki, wait_until};

pub const TOKEN: &str = "test-admin";
/// For the kubelet of the node `node`.
pub const NODE_TOKEN: &str = "test-node";
const NO_ACCOUNTS: &str = "--disable-admission-plugins=ServiceAccount";

pub struct Plane {
    pub port: u16,
    pub files: Volume,
    assets: PathBuf,
    idle: Mutex<Vec<Connection>>,
    serial: AtomicUsize,
    /// The apiserver, and then etcd.
    pub processes: [Process; 2],
}

/// A webhook registration. It covers one namespace of its own.
#[derive(Clone, Copy)]
pub struct Hook<'h> {
    pub port: u16,
    pub failure_policy: &'static str,
    pub timeout: u8,
    pub validating: bool,
    pub path: &'static str,
    pub reinvocation_policy: Option<&'static str>,
    /// The `caBundle`, if it is not the test CA.
    pub bundle: Option<&'h str>,
}

impl Hook<'_> {
    pub fn new(port: u16, failure_policy: &'static str) -> Self {
        Self {
            port,
            failure_policy,
            timeout: 10,
            validating: false,
            path: "/mutate",
            reinvocation_policy: None,
            bundle: None,
        }
    }
}

pub fn assets(variable: &str) -> PathBuf {
    let assets = std::env::var_os(variable).map(PathBuf::from).filter(|assets| assets.join("kube-apiserver").exists());
    assets.unwrap_or_else(|| {
        panic!("set {variable} to a folder with etcd and kube-apiserver; docs/development.md says how")
    })
}

impl Plane {
    pub fn start() -> Self {
        Self::start_from(&assets("KUBEBUILDER_ASSETS"), &[])
    }

    /// The newest version, with MutatingAdmissionPolicy turned on.
    pub fn with_policies() -> Self {
        let flags = [
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        ];
        Self::start_from(&assets("NEWEST_ASSETS"), &flags)
    }

    /// With the plugins ServiceAccount and NodeRestriction, as in most clusters.
    pub fn with_accounts() -> Self {
        Self::with_accounts_and("NodeRestriction")
    }

    /// With the plugin ServiceAccount, and these, with commas between.
    pub fn with_accounts_and(plugins: &str) -> Self {
        Self::launch(&assets("KUBEBUILDER_ASSETS"), &[&format!("--enable-admission-plugins={plugins}")])
    }

    pub fn start_from(assets: &Path, extra: &[&str]) -> Self {
        Self::launch(assets, &[extra, &[NO_ACCOUNTS]].concat())
    }

    fn launch(assets: &Path, extra: &[&str]) -> Self {
        let files = credentials();
        // etcd makes these sockets in its working directory.
        let (store, port) = ("unix://localhost:1", free_port());
        let etcd = spawn(
            assets,
            &files,
            "etcd",
            &[
                "--data-dir=etcd.data",
                "--unsafe-no-fsync",
                &format!("--listen-client-urls={store}"),
                &format!("--advertise-client-urls={store}"),
                "--listen-peer-urls=unix://localhost:2",
            ],
        );
        let flags = [
            &format!("--etcd-servers={store}"),
            &format!("--secure-port={port}"),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.1.0.0/16",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens",
            "--service-account-issuer=https://issuer.example.test",
            "--service-account-key-file=sa.pub",
            "--service-account-signing-key-file=sa.key",
        ];
        let mut apiserver = spawn(assets, &files, "kube-apiserver", &[&flags[..], extra].concat());
        wait_until("the apiserver", || {
            let log = || std::fs::read_to_string(files.file("kube-apiserver.log")).unwrap();
            assert!(apiserver.0.try_wait().unwrap().is_none(), "kube-apiserver exited:\n{}", log());
            let get = |path| Connection::tls(port)?.call(&authorized(TOKEN, Message::request("GET", path, "")));
            ["/readyz", "/api/v1/namespaces/default"]
                .into_iter()
                .all(|path| get(path).is_ok_and(|reply| reply.status() == 200))
        });
        let plane = Self {
            port,
            files,
            assets: assets.into(),
            idle: Mutex::default(),
            serial: AtomicUsize::new(0),
            processes: [apiserver, etcd],
        };
        // Through an ExternalName, the apiserver dials loopback with the name and protocol of any Service.
        let service =
            json!({"metadata": {"name": "hook"}, "spec": {"type": "ExternalName", "externalName": "localhost"}});
        plane.must("POST", "/api/v1/namespaces/default/services", &service);
        plane
    }

    /// A handler that panics closes the connection, which comes back here as status 500.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Message {
        self.call_as(TOKEN, method, path, body)
    }

    pub fn call_as(&self, token: &str, method: &str, path: &str, body: &Value) -> Message {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = authorized(token, Message::request(method, path, body))
            .with("content-type", content_type)
            .with("accept", "application/json");
        let pooled = self.idle.lock().unwrap().pop();
        let mut connection = pooled.unwrap_or_else(|| Connection::tls(self.port).unwrap());
        let Ok(reply) = connection.call(&request) else {
            return Message::response(500, "the apiserver closed the connection");
        };
        if reply.header("connection").is_none() {
            self.idle.lock().unwrap().push(connection);
        }
        reply
    }

    #[track_caller]
    pub fn must(&self, method: &str, path: &str, body: &Value) -> Value {
        let reply = self.call(method, path, body);
        assert!(reply.status() < 300, "{method} {path}: {}", reply.text());
        reply.json()
    }

    pub fn get(&self, path: &str) -> Message {
        self.call("GET", path, &Value::Null)
    }

    pub fn minor_version(&self) -> u32 {
        self.get("/version").json()["minor"].as_str().unwrap().trim_end_matches('+').parse().unwrap()
    }

    pub fn unique_name(&self, stem: &str) -> String {
        format!("{stem}-{}", self.serial.fetch_add(1, SeqCst))
    }

    /// Returns the namespace, once the apiserver calls the hook for it.
    pub fn register(&self, hook: Hook<'_>) -> String {
        let name = self.unique_name("lane");
        self.must("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        let account = json!({"metadata": {"name": "default"}});
        self.must("POST", &format!("/api/v1/namespaces/{name}/serviceaccounts"), &account);
        self.register_in(&name, hook);
        name
    }

    pub fn register_in(&self, namespace: &str, hook: Hook<'_>) {
        // The apiserver calls mutating hooks in the order of these names.
        let name = format!("hook-{:04}.example.test", self.serial.fetch_add(1, SeqCst));
        let mut webhook = json!({
            "name": name,
            "admissionReviewVersions": ["v1"],
            "failurePolicy": hook.failure_policy,
            "sideEffects": "None",
            "timeoutSeconds": hook.timeout,
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [{
                "apiGroups": ["*"],
                "apiVersions": ["*"],
                "operations": ["*"],
                "resources": ["*/*"],
                "scope": "Namespaced",
            }],
            "clientConfig": {
                "caBundle": BASE64_STANDARD.encode(hook.bundle.map_or_else(|| pki::CA.pem(), str::to_owned)),
                "service": {"namespace": "default", "name": "hook", "port": hook.port, "path": hook.path},
            },
        });
        hook.reinvocation_policy.inspect(|&policy| webhook["reinvocationPolicy"] = policy.into());
        let sort = if hook.validating { "validating" } else { "mutating" };
        let path = format!("/apis/admissionregistration.k8s.io/v1/{sort}webhookconfigurations");
        self.must("POST", &path, &json!({"metadata": {"name": name}, "webhooks": [webhook]}));
        wait_until("the registration to take effect", || {
            self.call(
                "POST",
                &format!("/api/v1/namespaces/{namespace}/configmaps?dryRun=All"),
                &json!({"metadata": {"name": "probe"}}),
            );
            self.get("/metrics").text().contains(&format!("name=\"{name}\""))
        });
    }

    pub fn admin_kubeconfig(&self) -> String {
        self.kubeconfig(TOKEN)
    }

    /// For a service account that is bound to no role.
    pub fn unprivileged_kubeconfig(&self) -> String {
        self.account_kubeconfig(&self.unique_name("nobody"))
    }

    /// Creates a ClusterRole, and an account that has only that.
    pub fn kubeconfig_with(&self, role: &Value) -> String {
        let (rbac, name) = ("/apis/rbac.authorization.k8s.io/v1", role["metadata"]["name"].as_str().unwrap());
        let binding = json!({
            "metadata": {"name": name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": name}],
        });
        self.must("POST", &format!("{rbac}/clusterroles"), role);
        self.must("POST", &format!("{rbac}/clusterrolebindings"), &binding);
        self.account_kubeconfig(name)
    }

    fn account_kubeconfig(&self, name: &str) -> String {
        let accounts = "/api/v1/namespaces/default/serviceaccounts";
        self.must("POST", accounts, &json!({"metadata": {"name": name}}));
        let token = self.must("POST", &format!("{accounts}/{name}/token"), &json!({"spec": {}}));
        self.kubeconfig(token["status"]["token"].as_str().unwrap())
    }

    fn kubeconfig(&self, token: &str) -> String {
        let token_file = self.unique_name("token");
        std::fs::write(self.files.path(&token_file), token).unwrap();
        let path = self.files.path(&self.unique_name("kubeconfig"));
        std::fs::write(&path, kubeconfig(self.port, json!({"tokenFile": token_file}))).unwrap();
        path
    }

    /// Has an administrator's kubectl work on these manifests, which must succeed.
    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str], manifests: &str) -> Output {
        let mut kubectl = self.tool("kubectl");
        succeed(kubectl.args(["--kubeconfig", &self.admin_kubeconfig()]).args(arguments).args(["-f", "-"]), manifests)
    }

    /// Runs a script that must succeed, with an administrator's kubectl and with failopen.
    #[track_caller]
    pub fn shell(&self, script: &str) -> Output {
        let own = Path::new(env!("CARGO_BIN_EXE_failopen")).parent().unwrap();
        let path = std::env::join_paths([own, &self.assets, Path::new("/usr/bin"), Path::new("/bin")]).unwrap();
        let mut bash = tool(Path::new("/bin"), &self.files, "bash");
        bash.env("PATH", path).env("KUBECONFIG", self.admin_kubeconfig());
        succeed(bash.args(["-e", "-o", "pipefail", "-c", script]), "")
    }

    /// Starts these controllers, with commas between, and adds a node that no kubelet serves.
    pub fn start_controllers(&self, names: &str) -> Process {
        self.must("POST", "/api/v1/nodes", &json!({"metadata": {"name": "node"}}));
        self.must("PATCH", "/api/v1/nodes/node", &json!({"spec": {"taints": null}}));
        let mut manager = self.tool("kube-controller-manager");
        manager.args(["--kubeconfig", &self.admin_kubeconfig(), "--controllers", names]);
        Process(manager.args(["--leader-elect=false", "--secure-port=0"]).stderr(Stdio::null()).spawn().unwrap())
    }

    /// A program from the same folder as the apiserver, with no environment but a home of its own.
    pub fn tool(&self, name: &str) -> Command {
        tool(&self.assets, &self.files, name)
    }
}

pub fn tool(assets: &Path, home: &Volume, name: &str) -> Command {
    let mut command = Command::new(assets.join(name));
    command.env_clear().env("HOME", home.file("")).current_dir(home.file(""));
    command
}

fn credentials() -> Volume {
    let signing = rcgen::KeyPair::generate().unwrap();
    Volume::with(&[
        ("tls.crt", &pki::LEAF.cert),
        ("tls.key", &pki::LEAF.key),
        ("sa.key", &signing.serialize_pem()),
        ("sa.pub", &signing.public_key_pem()),
        (
            "tokens",
            &format!(
                "{TOKEN},admin,1,system:masters\n{NODE_TOKEN},system:node:node,2,\"system:nodes,system:masters\"\n"
            ),
        ),
    ])
}

fn spawn(assets: &Path, files: &Volume, name: &str, arguments: &[&str]) -> Process {
    let log = File::create(files.file(&format!("{name}.log"))).unwrap();
    Process(tool(assets, files, name).args(arguments).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
}

fn authorized(token: &str, request: Message) -> Message {
    request.with("authorization", &format!("Bearer {token}"))
}
