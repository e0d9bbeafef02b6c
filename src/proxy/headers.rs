//! Which headers cross the proxy.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Request, Uri, Version};

use crate::config::values::Origin;

/// Turns a request from either protocol into the HTTP/1.1 one that the webhook gets.
pub(super) fn for_webhook<B>(mut request: Request<B>, upstream: &Origin) -> Request<B> {
    if !request.headers().contains_key(header::HOST) {
        let host = request.uri().authority().map_or_else(|| upstream.authority(), ToString::to_string);
        request.headers_mut().extend(HeaderValue::try_from(host).ok().map(|host| (header::HOST, host)));
    }
    if request.uri().scheme().is_some() {
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    *request.version_mut() = Version::HTTP_11;
    remove_hop_by_hop(request.headers_mut());
    // We could not judge a compressed answer, and hyper has already dealt with Expect.
    request.headers_mut().remove(header::ACCEPT_ENCODING);
    request.headers_mut().remove(header::EXPECT);
    detach(&mut request);
    request
}

pub(super) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let is_hop_by_hop = |name: &&HeaderName| {
        matches!(
            name.as_str(),
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "te"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
        )
    };
    let mut names: Vec<HeaderName> = headers.keys().filter(is_hop_by_hop).cloned().collect();
    if names.is_empty() {
        return;
    }
    // Beside Transfer-Encoding, a Content-Length is not the body's length.
    names.extend(headers.contains_key(header::TRANSFER_ENCODING).then_some(header::CONTENT_LENGTH));
    let listed = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','));
    names.extend(listed.filter_map(|name| name.trim().parse::<HeaderName>().ok()).filter(|name| name != header::HOST));
    for name in names {
        headers.remove(name);
    }
}

/// Copies the head out of hyper's read buffer, which it would otherwise keep alive for as long as the request lasts.
fn detach<B>(request: &mut Request<B>) {
    if let Ok(uri) = request.uri().to_string().parse() {
        *request.uri_mut() = uri;
    }
    for value in request.headers_mut().values_mut() {
        if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
            *value = copy;
        }
    }
}
