//! A client for the apiserver, from a kubeconfig or from the pod's service account.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::FutureExt;
use hyper::Uri;
use kube::client::AuthError;
use kube::config::{KubeConfigOptions, Kubeconfig as File, KubeconfigError};
use kube::{Client, Config};
use tokio::sync::Mutex;

use crate::sidecar::config::values::Origin;
use crate::sidecar::config::{Kubeconfig, TOKEN_FOLDER};

pub(crate) type ClusterError = Box<dyn std::error::Error + Send + Sync>;

/// The context of the kubeconfig that stands for the pod's service account.
const POD_CONTEXT: &str = "failopen:in-cluster";

pub(crate) struct Connector {
    source: Kubeconfig,
    client: ArcSwapOption<Client>,
    /// Held while a client is made, so that a credential plugin that hangs takes one thread, and not all of them.
    connecting: Arc<Mutex<()>>,
}

impl Connector {
    /// Call this inside a runtime. It fails if a kubeconfig is unusable. It dials nothing, and runs no plugin.
    pub fn new(source: Kubeconfig) -> Result<Self, String> {
        let client = read(&source).and_then(|config| {
            let has_plugin = config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some();
            (!has_plugin).then(|| Client::try_from(config)).transpose().map_err(without_secrets)
        });
        // A chart's upgrade can take the pod's token away, and a sidecar that does not start takes the webhook with it.
        let is_in_pod = matches!(source, Kubeconfig::InCluster) && in_cluster().is_ok();
        let client = client.or_else(|error| if is_in_pod { Ok(None) } else { Err(error) });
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
pub(crate) fn without_secrets(error: kube::Error) -> ClusterError {
    let mut causes = std::iter::successors(Some::<&dyn std::error::Error>(&error), |cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref()) {
        Some(AuthError::AuthExecRun { out, .. }) => format!("the credential plugin failed: {}", out.status).into(),
        Some(AuthError::AuthExecStart(cause)) => format!("the credential plugin cannot be started: {cause}").into(),
        Some(AuthError::AuthExecParse(_)) => "the credential plugin printed no ExecCredential".into(),
        // Its message quotes the URL, which may have a password.
        _ if matches!(error, kube::Error::ProxyProtocolUnsupported { .. }) => {
            "the proxy's URL must start with http://, https:// or socks5://".into()
        }
        _ => error.into(),
    }
}

/// What a command's client is made from.
pub(crate) fn config_as_kubectl(path: Option<&Path>, context: Option<String>) -> Result<Config, ClusterError> {
    let file = path.map_or_else(found_as_kubectl, from_file)?;
    let name = context.clone().or(file.current_context.clone()).unwrap_or_default();
    match file.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.as_ref()) {
        None if name.is_empty() => return Err("the kubeconfig has no current context: give --context".into()),
        None => return Err(format!("the kubeconfig has no context {name:?}").into()),
        Some(_) => {}
    }
    load(file, context)
}

/// The files in `KUBECONFIG` that exist, merged; or else the one in the home folder; or else the pod's account.
fn found_as_kubectl() -> Result<File, ClusterError> {
    let paths: Vec<_> = match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    if !paths.iter().any(|path| path.exists()) {
        let tried: String = paths.iter().map(|path| format!("{} does not exist, and ", path.display())).collect();
        return in_cluster().map_err(|_| format!("no kubeconfig: {tried}this is not a pod. Give --kubeconfig").into());
    }
    let mut existing = paths.iter().filter(|path| path.exists());
    existing.try_fold(File::default(), |merged, path| Ok(merged.merge(from_file(path)?)?))
}

fn read(source: &Kubeconfig) -> Result<Config, ClusterError> {
    let for_sidecar = |file| -> Result<Config, ClusterError> {
        let mut config = load(file, None)?;
        config.default_retry = false;
        if config.cluster_url.scheme_str() == Some("https") { Ok(config) } else { Err("server must be https".into()) }
    };
    match source {
        Kubeconfig::InCluster => for_sidecar(in_cluster()?),
        Kubeconfig::File(path) => {
            for_sidecar(from_file(path)?).map_err(|error| format!("{}: {error}", path.display()).into())
        }
    }
}

/// `Config::incluster` would also want the file `namespace`, which not every token volume has.
fn in_cluster() -> Result<File, ClusterError> {
    let variable = |name| std::env::var(name).map_err(|_| format!("{name} is not set: this is not a pod"));
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?.parse()?);
    let server = format!("https://{}", Origin { tls: true, host, port }.authority());
    let file = |name| format!("{TOKEN_FOLDER}/{name}");
    Ok(serde_json::from_value(serde_json::json!({
        "current-context": POD_CONTEXT,
        "contexts": [{"name": POD_CONTEXT, "context": {"cluster": "pod", "user": "pod"}}],
        "clusters": [{"name": "pod", "cluster": {"server": server, "certificate-authority": file("ca.crt")}}],
        "users": [{"name": "pod", "user": {"tokenFile": file("token")}}],
    }))?)
}

fn from_file(path: &Path) -> Result<File, ClusterError> {
    let cause = |error| match error {
        KubeconfigError::ReadConfig(error, _) => error.to_string(),
        // The parser's own message quotes the file, which holds credentials.
        KubeconfigError::Parse(_) => "this is not a kubeconfig".to_owned(),
        error => error.to_string(),
    };
    File::read_from(path).map_err(|error| format!("{}: {}", path.display(), cause(error)).into())
}

fn load(file: File, context: Option<String>) -> Result<Config, ClusterError> {
    let named: Vec<Uri> =
        file.clusters.iter().filter_map(|it| it.cluster.as_ref()?.proxy_url.as_ref()?.parse().ok()).collect();
    let is_of_pod = file.current_context.as_deref() == Some(POD_CONTEXT);
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    // With the features that we enable, kube's loader waits for nothing.
    let mut config = Config::from_custom_kubeconfig(file, &options).now_or_never().ok_or("it cannot be loaded")??;
    config.connect_timeout = Some(Duration::from_secs(5));
    // kube has also looked at HTTPS_PROXY. That is not for a plain server such as `kubectl proxy`, and a pod may have it
    // from a webhook, for the internet.
    config
        .proxy_url
        .take_if(|url| !named.contains(url) && (is_of_pod || config.cluster_url.scheme_str() != Some("https")));
    Ok(config)
}
