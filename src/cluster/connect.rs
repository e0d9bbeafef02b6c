//! A client for the apiserver, from a kubeconfig or from the pod's service account.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::FutureExt;
use kube::client::AuthError;
use kube::config::{KubeConfigOptions, KubeconfigError};
use kube::{Client, Config};
use tokio::sync::Mutex;

use crate::config::Kubeconfig;
use crate::config::values::Origin;

pub(crate) type ClusterError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) struct Connector {
    source: Kubeconfig,
    client: ArcSwapOption<Client>,
    /// Held while a client is made, so that a credential plugin that hangs takes one thread, and not all of them.
    connecting: Arc<Mutex<()>>,
}

impl Connector {
    /// Call this inside a runtime. It fails if the files are unusable. It dials nothing, and runs no plugin.
    pub fn new(source: Kubeconfig) -> Result<Self, String> {
        let client = read(&source).and_then(|config| {
            let has_plugin = config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some();
            (!has_plugin).then(|| Client::try_from(config)).transpose().map_err(without_secrets)
        });
        let client = client.map_err(|error| format!("FAILOPEN_KUBECONFIG: {error}"))?;
        Ok(Self { source, client: ArcSwapOption::from_pointee(client), connecting: Arc::default() })
    }

    pub(super) async fn client(&self) -> Result<Client, ClusterError> {
        let connecting = self.connecting.clone().lock_owned().await;
        if let Some(client) = self.client.load_full() {
            return Ok(Client::clone(&client));
        }
        let source = self.source.clone();
        let connect = move || (read(&source).and_then(|it| Client::try_from(it).map_err(without_secrets)), connecting);
        let (client, _connecting) = tokio::task::spawn_blocking(connect).await?;
        client.inspect(|client| self.client.store(Some(client.clone().into())))
    }

    /// After a failure, the files are read afresh, since tokens and certificates rotate.
    pub(super) fn forget(&self) {
        self.client.store(None);
    }
}

/// kube's errors quote what a credential plugin printed.
pub(super) fn without_secrets(error: kube::Error) -> ClusterError {
    let mut causes = std::iter::successors(Some::<&dyn std::error::Error>(&error), |cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref()) {
        Some(AuthError::AuthExecRun { out, .. }) => format!("the credential plugin failed: {}", out.status).into(),
        Some(AuthError::AuthExecParse(_)) => "the credential plugin printed no ExecCredential".into(),
        _ => error.into(),
    }
}

fn read(source: &Kubeconfig) -> Result<Config, ClusterError> {
    let mut config = match source {
        Kubeconfig::InCluster => in_cluster()?,
        Kubeconfig::File(path) => from_file(path).map_err(|error| format!("{}: {error}", path.display()))?,
    };
    config.connect_timeout = Some(Duration::from_secs(5));
    (config.proxy_url, config.default_retry) = (None, false);
    Ok(config)
}

/// `Config::incluster` would also want the file `namespace`, which not every token volume has.
fn in_cluster() -> Result<Config, ClusterError> {
    let variable = |name| std::env::var(name).map_err(|_| format!("{name} is not set: this is not a pod"));
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?.parse()?);
    let server = format!("https://{}", Origin { tls: true, host, port }.authority());
    let file = |name| format!("/var/run/secrets/kubernetes.io/serviceaccount/{name}");
    let settings = serde_json::from_value(serde_json::json!({
        "current-context": "pod",
        "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod"}}],
        "clusters": [{"name": "pod", "cluster": {"server": server, "certificate-authority": file("ca.crt")}}],
        "users": [{"name": "pod", "user": {"tokenFile": file("token")}}],
    }))?;
    from_kubeconfig(settings)
}

fn from_file(path: &Path) -> Result<Config, ClusterError> {
    match kube::config::Kubeconfig::read_from(path) {
        Ok(file) => from_kubeconfig(file),
        Err(KubeconfigError::ReadConfig(error, _)) => Err(error.into()),
        // The parser's own message quotes the file, which holds credentials.
        Err(KubeconfigError::Parse(_)) => Err("this is not a kubeconfig".into()),
        Err(error) => Err(error.into()),
    }
}

fn from_kubeconfig(file: kube::config::Kubeconfig) -> Result<Config, ClusterError> {
    let options = KubeConfigOptions::default();
    // With the features that we enable, kube's loader waits for nothing.
    let config = Config::from_custom_kubeconfig(file, &options).now_or_never().ok_or("it cannot be loaded")??;
    if config.cluster_url.scheme_str() == Some("https") { Ok(config) } else { Err("server must be https".into()) }
}
