//! A mutating webhook that does what the object's `misbehave` label asks for.

use std::convert::Infallible;
use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub fn acceptor(cert: &Path, key: &Path) -> Result<TlsAcceptor, Box<dyn Error>> {
    let chain = CertificateDer::pem_file_iter(cert)?.collect::<Result<_, _>>()?;
    let builder =
        ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_no_client_auth().with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?).into())
}

pub async fn serve(listener: TcpListener, acceptor: TlsAcceptor) -> std::io::Result<Infallible> {
    loop {
        let handshake = acceptor.accept(listener.accept().await?.0);
        tokio::spawn(async move {
            let stream = TokioIo::new(handshake.await.ok()?);
            http1::Builder::new().serve_connection(stream, service_fn(answer)).await.ok()
        });
    }
}

async fn answer(request: Request<Incoming>) -> Result<Response<String>, Box<dyn Error + Send + Sync>> {
    let review: Value =
        serde_json::from_slice(&Limited::new(request.into_body(), 16 << 20).collect().await?.to_bytes())?;
    let object = &review["request"]["object"];
    let add = |path: &str, value: Value| {
        let patch = json!([{"op": "add", "path": path, "value": value}]).to_string();
        json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch)})
    };
    let mut response = match object["metadata"]["labels"]["misbehave"].as_str() {
        Some("good-patch") => add("/metadata/labels/patched", "true".into()),
        // This works only on an object that has annotations already.
        Some("bad-patch") => add("/metadata/annotations/webhook-test", "true".into()),
        Some("duplicate-container") => add("/spec/containers/-", object["spec"]["containers"][0].clone()),
        Some("deny") => json!({"allowed": false, "status": {"code": 403, "message": "denied on request"}}),
        Some("hang") => std::future::pending().await,
        Some("http-500") => {
            return Ok(Response::builder().status(StatusCode::INTERNAL_SERVER_ERROR).body(String::new())?);
        }
        _ => json!({"allowed": true}),
    };
    response["uid"] = review["request"]["uid"].clone();
    let body = json!({"apiVersion": review["apiVersion"], "kind": "AdmissionReview", "response": response});
    Ok(Response::builder().header("content-type", "application/json").body(body.to_string())?)
}
