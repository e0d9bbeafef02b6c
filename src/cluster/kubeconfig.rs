//! Where the apiserver is and how to sign in, from a kubeconfig or from the pod's service account.

use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::config::Kubeconfig;
use crate::config::values::Origin;
use crate::tls::{Authority, Calling, Identity};
use crate::yaml;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub(super) struct Access {
    pub origin: Origin,
    /// Some gateways serve a cluster under a path.
    pub prefix: String,
    pub name: ServerName<'static>,
    pub tls: Arc<ClientConfig>,
    pub token: Option<String>,
}

impl Access {
    /// Reads the files afresh, since tokens and certificates rotate.
    pub fn load(source: &Kubeconfig) -> Result<Self, String> {
        match source {
            Kubeconfig::InCluster => Self::in_cluster(),
            Kubeconfig::File(path) => Self::from_file(path).map_err(|error| format!("{}: {error}", path.display())),
        }
    }

    fn in_cluster() -> Result<Self, String> {
        let variable = |name| std::env::var(name).map_err(|_| format!("{name} is not set: this is not a pod"));
        let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let server =
            if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") };
        let cluster = serde_json::json!({"server": server, "certificate-authority": "ca.crt"});
        Self::from_parts(&cluster, &serde_json::json!({"tokenFile": "token"}), Path::new(SERVICE_ACCOUNT))
    }

    fn from_file(path: &Path) -> Result<Self, String> {
        let (text, _) = yaml::decode(&std::fs::read(path).map_err(|error| error.to_string())?)?;
        let documents = yaml::read(&text).map_err(|error| error.to_string())?;
        let config = documents
            .iter()
            .map(|document| &document.value)
            .find(|value| value.is_object())
            .ok_or("this is not a kubeconfig")?;
        let entry = |sort: &str, name: Option<&Value>| {
            let entries = config.get(format!("{sort}s"))?.as_array()?;
            entries.iter().find(|entry| entry.get("name") == name)?.get(sort)
        };
        let context = entry("context", config.get("current-context")).ok_or("current-context names no context")?;
        let cluster = entry("cluster", context.get("cluster")).ok_or("the current context names no cluster")?;
        let user = entry("user", context.get("user")).unwrap_or(&Value::Null);
        Self::from_parts(cluster, user, path.parent().unwrap_or(path))
    }

    fn from_parts(cluster: &Value, user: &Value, directory: &Path) -> Result<Self, String> {
        let text =
            |owner: &Value, field: &str| owner.get(field)?.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let file = |owner: &Value, field: &str| {
            let path = text(owner, field).map(|path| directory.join(path));
            path.map(|path| std::fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))).transpose()
        };
        let pem = |owner: &Value, field: &str| match text(owner, &format!("{field}-data")) {
            Some(data) => BASE64_STANDARD
                .decode(data.replace(['\r', '\n'], ""))
                .map(Some)
                .map_err(|_| format!("{field}-data is not base64")),
            None => file(owner, field),
        };
        if ["exec", "auth-provider"].iter().any(|plugin| user.get(plugin).is_some_and(Value::is_object)) {
            return Err("credential plugins are not supported: use a token or a client certificate".to_owned());
        }

        let server = text(cluster, "server").ok_or("the cluster has no server")?;
        let (origin, prefix) = Origin::split(&server);
        let origin =
            Some(Origin::parse(origin).map_err(|error| format!("server {error}"))?).filter(|origin| origin.tls);
        let origin = origin.ok_or("server must be https")?;
        let name = text(cluster, "tls-server-name").unwrap_or_else(|| origin.host.clone());
        let name = ServerName::try_from(name).map_err(|_| "the server's name is not a host name")?;

        let authority = pem(cluster, "certificate-authority")?.map(|pem| Authority::from_pem(&pem)).transpose()?;
        if authority.is_none() && cluster.get("insecure-skip-tls-verify") != Some(&Value::Bool(true)) {
            return Err("the cluster needs certificate-authority or certificate-authority-data".to_owned());
        }
        let pair = pem(user, "client-certificate")?.zip(pem(user, "client-key")?);
        let identity = pair.map(|(cert, key)| Identity::from_pem(&cert, &key)).transpose()?;
        let token = file(user, "tokenFile")?
            .map(|token| String::from_utf8_lossy(&token).trim().to_owned())
            .or(text(user, "token"));
        let prefix = prefix.trim_end_matches('/').to_owned();
        Ok(Self {
            origin,
            prefix,
            name: name.clone(),
            tls: Calling::new(authority, name.clone(), identity)?.for_one_connection().0,
            token,
        })
    }
}
