//! Single reads: the apiserver's version, and `/openapi/v3` for a group and version.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, ETAG, HeaderValue, IF_NONE_MATCH};
use hyper::{Request, Response, StatusCode};
use kube::client::Body;

use super::connect::{ClusterError, Connector, without_secrets};
use crate::verdict::json;
use crate::verdict::names::{is_dns_label, is_dns_subdomain};
use crate::verdict::schema::Published;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT: usize = 16 * 1024 * 1024;

pub(crate) struct Fetched {
    pub published: Published,
    pub etag: Option<HeaderValue>,
}

impl Connector {
    /// `None` if the document still has this `etag`.
    pub async fn schema(
        &self,
        group: &str,
        version: &str,
        etag: Option<&HeaderValue>,
    ) -> Result<Option<Fetched>, ClusterError> {
        let path = match group {
            _ if !is_dns_label(version) => return Err("not an API version".into()),
            "" => format!("api/{version}"),
            _ if is_dns_subdomain(group) => format!("apis/{group}/{version}"),
            _ => return Err("not an API group".into()),
        };
        let (head, body) = self.get(&format!("/openapi/v3/{path}"), etag).await?.into_parts();
        if head.status == StatusCode::NOT_MODIFIED {
            return Ok(None);
        }
        let group = group.to_owned();
        let published = tokio::task::spawn_blocking(move || Published::read(&group, &json::lossy(&body))).await?;
        let published = published.map_err(|_| "the document is not JSON, or is too large")?;
        Ok(Some(Fetched { published, etag: head.headers.get(ETAG).cloned() }))
    }

    pub async fn minor_version(&self) -> Option<u32> {
        minor_of(&serde_json::from_slice(self.get("/version", None).await.ok()?.body()).ok()?)
    }

    async fn get(&self, path: &str, etag: Option<&HeaderValue>) -> Result<Response<Bytes>, ClusterError> {
        let mut request = Request::get(path).header(ACCEPT, "application/json").body(Body::empty())?;
        request.headers_mut().extend(etag.map(|etag| (IF_NONE_MATCH, etag.clone())));
        let get = async {
            let response = self.client().await?.send(request).await.inspect_err(|_| self.forget());
            let (head, body) = response.map_err(without_secrets)?.into_parts();
            match head.status {
                StatusCode::OK | StatusCode::NOT_MODIFIED => {
                    Ok(Response::from_parts(head, Limited::new(body, MAX_DOCUMENT).collect().await?.to_bytes()))
                }
                status => {
                    (status == StatusCode::UNAUTHORIZED).then(|| self.forget());
                    Err(format!("the apiserver answered {status}").into())
                }
            }
        };
        tokio::time::timeout(TIMEOUT, get).await.map_err(|_| "the apiserver did not answer in time")?
    }
}

/// From the answer to `/version`. An apiserver that emulates an older version behaves as that one. Providers add a `+`.
pub(crate) fn minor_of(version: &serde_json::Value) -> Option<u32> {
    ["emulationMinor", "minor"].into_iter().find_map(|it| version.get(it)?.as_str()?.trim_end_matches('+').parse().ok())
}
