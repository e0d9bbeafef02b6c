//! One read of `/openapi/v3` for a group and version.

use std::error::Error;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, AUTHORIZATION, ETAG, HOST, HeaderValue, IF_NONE_MATCH, USER_AGENT};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::kubeconfig::Access;
use crate::config::Kubeconfig;
use crate::verdict::json;
use crate::verdict::names::{is_dns_label, is_dns_subdomain};
use crate::verdict::schema::Published;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT: usize = 16 * 1024 * 1024;

type Failure = Box<dyn Error + Send + Sync>;

pub(crate) struct Fetched {
    pub published: Published,
    pub etag: Option<HeaderValue>,
}

/// `None` if the document still has this `etag`.
pub(crate) async fn fetch(
    source: &Kubeconfig,
    group: &str,
    version: &str,
    etag: Option<&HeaderValue>,
) -> Result<Option<Fetched>, Failure> {
    let path = match group {
        _ if !is_dns_label(version) => return Err("not an API version".into()),
        "" => format!("api/{version}"),
        _ if is_dns_subdomain(group) => format!("apis/{group}/{version}"),
        _ => return Err("not an API group".into()),
    };
    let access = Access::load(source)?;
    let mut request = Request::get(format!("{}/openapi/v3/{path}", access.prefix))
        .header(HOST, access.origin.authority())
        .header(ACCEPT, "application/json")
        .header(USER_AGENT, concat!("failopen/", env!("CARGO_PKG_VERSION")));
    if let Some(token) = &access.token {
        request = request.header(AUTHORIZATION, format!("Bearer {token}"));
    }
    if let Some(etag) = etag {
        request = request.header(IF_NONE_MATCH, etag);
    }
    let response = tokio::time::timeout(TIMEOUT, get(access, request.body(String::new())?)).await;
    let (head, body) = response.map_err(|_| "the apiserver did not answer in time")??.into_parts();
    match head.status {
        StatusCode::OK => {}
        StatusCode::NOT_MODIFIED => return Ok(None),
        status => return Err(format!("the apiserver answered {status}").into()),
    }
    let group = group.to_owned();
    let published = tokio::task::spawn_blocking(move || Published::read(&group, &json::lossy(&body))).await?;
    let published = published.map_err(|_| "the document is not JSON, or is too large")?;
    Ok(Some(Fetched { published, etag: head.headers.get(ETAG).cloned() }))
}

async fn get(access: Access, request: Request<String>) -> Result<hyper::Response<bytes::Bytes>, Failure> {
    let stream = TcpStream::connect((&*access.origin.host, access.origin.port)).await?;
    let stream = TlsConnector::from(access.tls).connect(access.name, stream).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    Ok(hyper::Response::from_parts(head, Limited::new(body, MAX_DOCUMENT).collect().await?.to_bytes()))
}
