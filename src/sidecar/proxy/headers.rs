//! Which headers cross the proxy.

use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Request, Response, Uri, Version};

/// h2 has the host in the URI, and HTTP/1.0 need have none.
pub(super) fn ensure_host<B>(request: &mut Request<B>, default: Option<&HeaderValue>) {
    if !request.headers().contains_key(header::HOST) {
        let host = request.uri().authority().and_then(|host| host.as_str().try_into().ok()).or(default.cloned());
        request.headers_mut().extend(host.map(|host| (header::HOST, host)));
    }
}

/// Turns a request from either protocol into the HTTP/1.1 one that the webhook gets.
pub(super) fn for_webhook<B>(request: &mut Request<B>) {
    if request.uri().scheme().is_some() {
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    *request.version_mut() = Version::HTTP_11;
    remove_hop_by_hop(request.headers_mut());
    // We could not judge a compressed answer, and hyper has already dealt with Expect.
    request.headers_mut().remove(header::ACCEPT_ENCODING);
    request.headers_mut().remove(header::EXPECT);
}

/// If the webhook's connection ends with this answer, so does the caller's.
pub(super) fn for_caller(response: &mut Response<Incoming>) {
    let says = |wanted: &str| connection_options(response.headers()).any(|option| option.eq_ignore_ascii_case(wanted));
    let is_delimited = hyper::body::Body::size_hint(response.body()).exact().is_some()
        || response.headers().contains_key(header::TRANSFER_ENCODING);
    let is_last = says("close") || (response.version() == Version::HTTP_10 && !says("keep-alive")) || !is_delimited;
    *response.version_mut() = Version::HTTP_11;
    remove_hop_by_hop(response.headers_mut());
    if is_last {
        close(response);
    }
}

/// Asks the caller to dial again, which is its only way to reach another replica.
pub(super) fn close<B>(response: &mut Response<B>) {
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
}

/// Whether [`close`] has been called on a response.
pub(super) fn closes<B>(response: &Response<B>) -> bool {
    response.headers().contains_key(header::CONNECTION)
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let values = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim)
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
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
    let listed = connection_options(headers).filter_map(|name| name.parse::<HeaderName>().ok());
    names.extend(listed.filter(|name| name != header::HOST));
    for name in names {
        headers.remove(name);
    }
}
