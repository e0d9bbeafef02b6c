//! A client for the apiserver, from a kubeconfig or from the pod's service account.

use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use kube::config::KubeConfigOptions;
use kube::{Client, Config};
use serde_json::Value;

use crate::config::Kubeconfig;
use crate::config::values::Origin;
use crate::yaml;

pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A watch is asked to end after this long, so a longer silence means that the apiserver is gone.
pub(super) const WATCH_SECONDS: u32 = 20;

pub(crate) struct Connector {
    source: Kubeconfig,
    client: Mutex<Option<Client>>,
}

impl Connector {
    /// Call this inside a runtime. It fails if the credentials are unusable, and dials nothing.
    pub fn new(source: Kubeconfig) -> Result<Self, String> {
        let this = Self { source, client: Mutex::default() };
        this.client().map_err(|error| format!("FAILOPEN_KUBECONFIG: {error}"))?;
        Ok(this)
    }

    pub(super) fn client(&self) -> Result<Client, Failure> {
        let mut held = self.client.lock().unwrap_or_else(PoisonError::into_inner);
        let client = held.take().map_or_else(|| self.connect(), Ok)?;
        Ok(held.insert(client).clone())
    }

    /// After a failure, the files are read afresh, since tokens and certificates rotate.
    pub(super) fn forget(&self) {
        self.client.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    fn connect(&self) -> Result<Client, Failure> {
        let mut config = match &self.source {
            Kubeconfig::InCluster => in_cluster()?,
            Kubeconfig::File(path) => from_file(path).map_err(|error| format!("{}: {error}", path.display()))?,
        };
        config.connect_timeout = Some(Duration::from_secs(5));
        config.read_timeout = Some(Duration::from_secs((WATCH_SECONDS + 4).into()));
        (config.proxy_url, config.default_retry) = (None, false);
        Ok(Client::try_from(config)?)
    }
}

/// `Config::incluster` would also want the file `namespace`, which not every token volume has.
fn in_cluster() -> Result<Config, Failure> {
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

/// `Kubeconfig::read_from` would bring half a megabyte of a second YAML reader into the binary.
fn from_file(path: &Path) -> Result<Config, Failure> {
    let (text, _) = yaml::decode(&std::fs::read(path)?)?;
    // A parser's own message quotes the file, which holds credentials.
    let document = yaml::read(&text).unwrap_or_default().into_iter().map(|it| it.value).find(Value::is_object);
    let file = document.and_then(|document| serde_json::from_value(document).ok());
    let mut file: kube::config::Kubeconfig = file.ok_or("this is not a kubeconfig")?;

    // As for kubectl, the files that it names are relative to its own folder.
    let authorities = file.clusters.iter_mut().flat_map(|it| &mut it.cluster).map(|it| &mut it.certificate_authority);
    let users = file.auth_infos.iter_mut().flat_map(|it| &mut it.auth_info);
    let credentials = users.flat_map(|user| [&mut user.client_certificate, &mut user.client_key, &mut user.token_file]);
    for name in authorities.chain(credentials).flatten() {
        *name = path.with_file_name(&name).display().to_string();
    }
    from_kubeconfig(file)
}

fn from_kubeconfig(file: kube::config::Kubeconfig) -> Result<Config, Failure> {
    let options = KubeConfigOptions::default();
    // Only a provider that must be asked over the network makes this wait.
    let config = Config::from_custom_kubeconfig(file, &options).now_or_never().transpose()?;
    let is_plain = |config: &Config| config.auth_info.exec.is_none() && config.auth_info.auth_provider.is_none();
    let config =
        config.filter(is_plain).ok_or("credential plugins are not supported: use a token or a client certificate")?;
    if config.cluster_url.scheme_str() == Some("https") { Ok(config) } else { Err("server must be https".into()) }
}
