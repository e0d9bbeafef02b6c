//! Requests to the apiserver. Lists go on past what RBAC forbids, so that every missing permission is named at once.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{HeaderValue, WARNING};
use hyper::{Request, Response};
use kube::Client;
use kube::api::{ListMeta, ListParams, PostParams};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::sidecar::cluster::{client_as_kubectl, minor_of, without_secrets};
use crate::tools::manifest::value::{at, list, set, set_metadata, text};
use crate::tools::missed::DryRun;

pub(super) struct Reader<'a> {
    pub api: &'a Api,
    lacking: RefCell<BTreeSet<(Need, String)>>,
    /// Each list that was forbidden, with its namespace.
    forbidden: RefCell<Vec<(Resource, String)>>,
}

/// Whether the command can do without a resource.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Required,
    Optional,
    /// It only makes the report more exact.
    Advisory,
}

pub(super) const fn required(group: &'static str, plural: &'static str) -> (Resource, Need) {
    (Resource { group, plural }, Need::Required)
}

pub(super) const fn optional(group: &'static str, plural: &'static str) -> (Resource, Need) {
    (Resource { group, plural }, Need::Optional)
}

pub(super) const fn advisory(group: &'static str, plural: &'static str) -> (Resource, Need) {
    (Resource { group, plural }, Need::Advisory)
}

impl<'a> Reader<'a> {
    pub fn new(api: &'a Api) -> Self {
        Self { api, lacking: RefCell::default(), forbidden: RefCell::default() }
    }

    /// Hands over each object, a page at a time. False if RBAC forbids the list.
    pub async fn for_each(
        &self,
        (resource, need): (Resource, Need),
        namespace: &str,
        selectors: ListParams,
        take: impl FnMut(Value),
    ) -> Result<bool, String> {
        match self.api.for_each(resource, namespace, selectors, take).await {
            Err(Error::Forbidden(permission)) => {
                self.lacking.borrow_mut().insert((need, permission));
                self.forbidden.borrow_mut().push((resource, namespace.to_owned()));
                Ok(false)
            }
            listed => Ok(listed.map(|()| true)?),
        }
    }

    /// The objects that `keep` wants, less their `managedFields`. What is forbidden reads as empty.
    pub async fn list(
        &self,
        resource: (Resource, Need),
        namespace: &str,
        selectors: ListParams,
        keep: impl Fn(&Value) -> bool,
    ) -> Result<Vec<Value>, String> {
        let mut kept = Vec::new();
        let take = |mut object: Value| {
            set_metadata(&mut object, "managedFields", Value::Null);
            kept.extend(Some(object).filter(&keep));
        };
        self.for_each(resource, namespace, selectors, take).await?;
        Ok(kept)
    }

    /// The same for several resources, with no selector.
    pub async fn list_all(
        &self,
        resources: &[(Resource, Need)],
        namespace: &str,
        keep: impl Fn(&Value) -> bool,
    ) -> Result<Vec<Value>, String> {
        let mut objects = Vec::new();
        for &resource in resources {
            objects.extend(self.list(resource, namespace, ListParams::default(), &keep).await?);
        }
        Ok(objects)
    }

    /// Whether a list that has been tried was allowed, so that what it lacked is not there.
    pub fn could_list(&self, resource: Resource, namespace: &str) -> bool {
        !self.forbidden.borrow().contains(&(resource, namespace.to_owned()))
    }

    /// What RBAC forbade, as in `list pods`.
    pub fn lacking(&self, wanted: Need) -> Vec<String> {
        self.lacking.borrow().iter().filter(|(need, _)| *need == wanted).map(|(_, what)| what.clone()).collect()
    }

    /// A line for each missing permission that may change the result.
    pub fn unknowns(&self) -> Vec<String> {
        [Need::Required, Need::Optional]
            .into_iter()
            .flat_map(|it| self.lacking(it))
            .map(|it| Error::Forbidden(it).into())
            .collect()
    }
}

// Paged lists, discovery and dry runs, with errors that name what is missing.

/// As for kubectl.
const PAGE: u32 = 500;
/// The apiserver's own limit on a request. It covers kube's retries too, which back off after a 429.
const TIMEOUT: Duration = Duration::from_secs(60);
const NO_APISERVER: &str = "the kubeconfig's server is not a Kubernetes apiserver";

pub(super) struct Api {
    client: Client,
    server: String,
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

enum Error {
    /// With what may not be done, as in `list pods`.
    Forbidden(String),
    NotFound,
    Other(String),
}

impl Api {
    /// Succeeds only if the apiserver answers, and accepts the credentials.
    pub async fn connect(kubeconfig: Option<&Path>, context: Option<String>) -> Result<Self, String> {
        let (client, server) = client_as_kubectl(kubeconfig, context).map_err(|error| error.to_string())?;
        let mut this = Self { client, server, minor_version: None, groups: Vec::new() };
        this.minor_version = minor_of(&this.get("/version").await?);
        let discovery = this.get("/apis").await?;
        let groups = list(&discovery, "/groups");
        this.groups = groups.filter_map(|it| Some(at(it, "/preferredVersion/groupVersion").as_str()?.into())).collect();
        Ok(this)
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
    async fn for_each(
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

    pub async fn metrics(&self) -> Result<String, String> {
        Ok(String::from_utf8_lossy(&self.fetch("/metrics").await?).into_owned())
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
        Error::Other(format!("cannot {what} from the cluster at {}: {cause}", self.server))
    }
}

fn parse<'b, T: Deserialize<'b>>(body: &'b [u8]) -> Result<T, Error> {
    serde_json::from_slice(body).map_err(|_| Error::Other(NO_APISERVER.to_owned()))
}

/// The items of a list lack their kind.
fn as_manifest(api_version: &str, kind: &str, item: Value) -> Value {
    let mut object = serde_json::json!({"apiVersion": api_version, "kind": kind});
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
