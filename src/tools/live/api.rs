//! Requests to the apiserver: paged lists, discovery, dry runs and evictions, with errors that name what is missing.

use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{HeaderValue, WARNING};
use hyper::{Request, Response};
use kube::api::{ListMeta, ListParams, PostParams};
use kube::{Client, Config};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::sidecar::cluster::{config_as_kubectl, minor_of, without_secrets};
use crate::sidecar::telemetry::shorten_tokens;
use crate::tools::calls::CallCounts;
use crate::tools::manifest::Object;
use crate::tools::manifest::value::{at, list, set, text};
use crate::tools::missed::DryRun;

/// As for kubectl.
const PAGE: u32 = 500;
/// The apiserver's own limit on a request. It covers kube's retries too, which back off after a 429.
const TIMEOUT: Duration = Duration::from_secs(60);
const NO_APISERVER: &str = "the kubeconfig's server is not a Kubernetes apiserver";

pub(super) struct Api {
    client: Client,
    config: Config,
    pub minor_version: Option<u32>,
    /// The preferred version of each API group, as in `apps/v1`.
    groups: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Resource {
    /// A group, for its preferred version; or a group and a version, as in `apps/v1`.
    pub group: &'static str,
    pub plural: &'static str,
}

/// The items are parsed one at a time, since a parsed object is many times the size of its text.
#[derive(Deserialize)]
struct Page<'b> {
    kind: String,
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<&'b RawValue>>,
}

pub(super) enum Eviction {
    Done,
    /// A disruption budget allows none for now, the apiserver is busy, or the pod has just gone. With the message.
    NotNow(String),
}

pub(super) enum Error {
    /// With what may not be done, as in `list pods`.
    Forbidden(String),
    NotFound,
    Other(String),
}

impl Api {
    /// Succeeds only if the apiserver answers, and accepts the credentials.
    pub async fn connect(kubeconfig: Option<&Path>, context: Option<String>) -> Result<Self, String> {
        let mut this = Self::new(config_as_kubectl(kubeconfig, context).map_err(|error| error.to_string())?)?;
        this.minor_version = minor_of(&this.get("/version").await?);
        let discovery = this.get("/apis").await?;
        let groups = list(&discovery, "/groups");
        this.groups = groups.filter_map(|it| Some(at(it, "/preferredVersion/groupVersion").as_str()?.into())).collect();
        Ok(this)
    }

    /// Call this inside a runtime. It runs the credential plugin, if any.
    fn new(config: Config) -> Result<Self, String> {
        let client = Client::try_from(config.clone()).map_err(|error| without_secrets(error).to_string())?;
        Ok(Self { client, config, minor_version: None, groups: Vec::new() })
    }

    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub async fn serves(&self, group_version: &str, plural: &str) -> Result<bool, String> {
        match self.get(&format!("/apis/{group_version}")).await {
            Ok(served) => Ok(list(&served, "/resources").any(|it| text(it, "/name") == plural)),
            Err(Error::NotFound) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Hands over each object, a page at a time. A resource that the cluster lacks has none.
    ///
    /// `namespace` is empty for a resource that has no namespaces.
    pub async fn for_each(
        &self,
        Resource { group, plural }: Resource,
        namespace: &str,
        selectors: ListParams,
        mut take: impl FnMut(Value),
    ) -> Result<(), Error> {
        let (root, version) = match self.groups.iter().find(|it| it.split('/').next() == Some(group)) {
            _ if group.is_empty() => ("api", "v1"),
            _ if group.contains('/') => ("apis", group),
            Some(version) => ("apis", version.as_str()),
            None => return Ok(()),
        };
        let (within, place) = match namespace {
            "" => Default::default(),
            _ => (format!("/namespaces/{namespace}"), format!(" in the namespace {namespace}")),
        };
        let group = group.split('/').next().unwrap_or(group);
        let what = format!("list {}{place}", format!("{plural}.{group}").trim_end_matches('.'));
        let collection = kube::core::Request::new(format!("/{root}/{version}{within}/{plural}"));
        let mut next = ListParams { limit: selectors.limit.or(Some(PAGE)), ..selectors };
        loop {
            let request = collection.list(&next).map_err(|error| Error::Other(format!("cannot {what}: {error}")))?;
            let body = match self.read(request, &what).await {
                Err(Error::NotFound) => return Ok(()),
                body => body?,
            };
            let Page { kind, metadata, items } = parse(&body)?;
            next.continue_token = metadata.continue_.filter(|token| !token.is_empty());
            for item in items.into_iter().flatten() {
                take(as_manifest(version, kind.trim_end_matches("List"), parse(item.get().as_bytes())?));
            }
            if next.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    /// Has the apiserver admit a pod, and not store it.
    pub async fn dry_run(&self, namespace: &str, pod: &Value) -> DryRun {
        let answer = async {
            let pods = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
            let request = pods.create(&PostParams { dry_run: true, ..PostParams::default() }, pod.to_string().into());
            self.send(request.map_err(|error| Error::Other(error.to_string()))?, "get a dry run").await
        };
        let (head, body) = match answer.await {
            Ok(answer) => answer.into_parts(),
            Err(error) => return DryRun::Unanswered(error.into()),
        };
        // Each is a code, an agent and a quoted text: `299 - "text"`.
        let warning =
            |header: &HeaderValue| serde_json::from_slice(header.as_bytes().splitn(3, |it| *it == b' ').last()?).ok();
        let warnings = head.headers.get_all(WARNING).iter().filter_map(warning).collect();
        match parse(&body) {
            Ok(pod) if head.status.is_success() => DryRun::Admitted { pod, warnings },
            Ok(status) => DryRun::Refused(status),
            Err(_) => DryRun::Unanswered(format!("the dry run was answered {}, with no JSON", head.status)),
        }
    }

    pub async fn call_counts(&self) -> Result<CallCounts, String> {
        Ok(CallCounts::read(&String::from_utf8_lossy(&self.fetch("/metrics").await?)))
    }

    async fn get(&self, path: &str) -> Result<Value, Error> {
        parse(&self.fetch(path).await?)
    }

    async fn fetch(&self, path: &str) -> Result<Bytes, Error> {
        let request = Request::get(path).body(Vec::new()).map_err(|error| Error::Other(error.to_string()))?;
        self.read(request, &format!("get {path}")).await
    }

    /// The body of a successful answer.
    async fn read(&self, request: Request<Vec<u8>>, what: &str) -> Result<Bytes, Error> {
        let (head, body) = self.send(request, what).await?.into_parts();
        match head.status.as_u16() {
            200 => Ok(body),
            403 => Err(Error::Forbidden(what.to_owned())),
            404 => Err(Error::NotFound),
            401 => Err(self.error(what, "it does not accept the credentials")),
            code => {
                let status = parse(&body).unwrap_or_default();
                Err(self.error(what, &format!("it answered {code}: {}", text(&status, "/message"))))
            }
        }
    }

    async fn send(&self, request: Request<Vec<u8>>, what: &str) -> Result<Response<Bytes>, Error> {
        let exchange = async {
            let (head, body) = self.client.send(request.map(Into::into)).await?.into_parts();
            Ok(Response::from_parts(head, body.collect_bytes().await?))
        };
        match tokio::time::timeout(TIMEOUT, exchange).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(error)) => {
                let error = without_secrets(error);
                let causes = std::iter::successors(Some::<&dyn std::error::Error>(&*error), |cause| cause.source());
                Err(self.error(what, &causes.last().map(ToString::to_string).unwrap_or_default()))
            }
            Err(_) => Err(self.error(what, &format!("it was silent or too busy for {} s", TIMEOUT.as_secs()))),
        }
    }

    /// `what` completes "cannot".
    fn error(&self, what: &str, cause: &str) -> Error {
        Error::Other(format!("cannot {what} from the cluster at {}: {cause}", self.config.cluster_url))
    }
}

/// A client that never sends a request again by itself. An eviction that was refused may no longer be safe later.
pub(super) struct Evictor(Api);

impl Evictor {
    pub fn new(api: &Api) -> Result<Self, String> {
        let mut config = api.config.clone();
        config.default_retry = false;
        Api::new(config).map(Self)
    }

    /// Evicts this very pod, and no later one of its name.
    pub async fn evict(&self, pod: Object<'_>) -> Result<Eviction, String> {
        let body = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name()},
            "deleteOptions": {"preconditions": {"uid": pod.uid()}},
        });
        let pods = kube::core::Request::new(format!("/api/v1/namespaces/{}/pods", pod.namespace()));
        let request = pods.create_subresource("eviction", pod.name(), &PostParams::default(), body.to_string().into());
        let answer = self.0.send(request.map_err(|error| error.to_string())?, "get an eviction").await?;
        let status: Value = parse(answer.body()).unwrap_or_default();
        let causes = list(&status, "/details/causes").map(|cause| text(cause, "/message"));
        let why = [text(&status, "/message")].into_iter().chain(causes).collect::<Vec<_>>().join(" ");
        match answer.status().as_u16() {
            200 | 201 => Ok(Eviction::Done),
            404 | 409 | 429 => Ok(Eviction::NotNow(shorten_tokens(&why).into())),
            code => Err(format!("the eviction of {} was answered {code}: {}", pod.name(), shorten_tokens(&why))),
        }
    }
}

fn parse<'b, T: Deserialize<'b>>(body: &'b [u8]) -> Result<T, Error> {
    serde_json::from_slice(body).map_err(|_| Error::Other(NO_APISERVER.to_owned()))
}

/// The items of a list lack their kind.
fn as_manifest(api_version: &str, kind: &str, item: Value) -> Value {
    let mut object = json!({"apiVersion": api_version, "kind": kind});
    if let Value::Object(fields) = item {
        fields.into_iter().for_each(|(key, value)| set(&mut object, &key, value));
    }
    object
}

impl From<Error> for String {
    fn from(error: Error) -> Self {
        match error {
            Error::Forbidden(what) => format!("you lack the permission to {what}"),
            Error::Other(message) => message,
            Error::NotFound => NO_APISERVER.to_owned(),
        }
    }
}
