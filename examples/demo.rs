//! Puts the real proxy in front of a webhook that misbehaves, and shows what the apiserver would receive.

#[path = "webhook/misbehave.rs"]
mod misbehave;

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use hyper::Request;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TIMEOUT: Duration = Duration::from_secs(2);

#[tokio::main]
async fn main() -> Result<()> {
    let (directory, pair) = (tempfile::tempdir()?, rcgen::generate_simple_self_signed(["localhost".to_owned()])?);
    let (cert, key) = (directory.path().join("tls.crt"), directory.path().join("tls.key"));
    std::fs::write(&cert, pair.cert.pem())?;
    std::fs::write(&key, pair.signing_key.serialize_pem())?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let webhook = listener.local_addr()?;
    tokio::spawn(misbehave::serve(listener, misbehave::acceptor(&cert, &key)?));
    let proxy = failopen::harness::spawn(&[
        ("FAILOPEN_UPSTREAM", &format!("https://{webhook}")),
        ("FAILOPEN_TLS_CERT", &cert.to_string_lossy()),
        ("FAILOPEN_TLS_KEY", &key.to_string_lossy()),
        ("FAILOPEN_POLICY", "Ignore"),
        ("FAILOPEN_LISTEN_ADDR", "127.0.0.1:0"),
        ("FAILOPEN_ADMIN_ADDR", "127.0.0.1:0"),
    ])?;

    let mut roots = RootCertStore::empty();
    roots.add(pair.cert.der().clone())?;
    let builder =
        ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions()?;
    let connector = TlsConnector::from(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()));

    println!("Creating a pod, with FAILOPEN_POLICY=Ignore and a timeout of {TIMEOUT:?}:\n");
    println!("{:21}{:26}THE APISERVER RECEIVES", "CASE", "THE WEBHOOK SAYS");
    let mut warnings = Vec::new();
    for case in ["good-patch", "bad-patch", "duplicate-container", "hang", "deny"] {
        let (said, _) = ask(&connector, webhook, case).await?;
        let (received, took) = ask(&connector, proxy, case).await?;
        let how = if said == received {
            "the same bytes".to_owned()
        } else {
            format!("after {:.1} s, with a warning", took.as_secs_f32())
        };
        let (said, received) = (parse(said.as_deref())?, parse(received.as_deref())?);
        println!("{case:21}{:26}{} ({how})", describe(&said), describe(&received));
        warnings.extend(received["warnings"][0].as_str().map(str::to_owned));
    }
    println!("\nkubectl would print:");
    warnings.iter().for_each(|warning| println!("Warning: {warning}"));
    Ok(())
}

/// Sends a review as the apiserver would. There is no answer if the time runs out.
async fn ask(connector: &TlsConnector, address: SocketAddr, case: &str) -> Result<(Option<Vec<u8>>, Duration)> {
    let review = json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": {
        "uid": case,
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "operation": "CREATE",
        "object": {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "web", "labels": {"misbehave": case}},
            "spec": {"containers": [{"name": "app", "image": "app:1"}]},
        },
    }});
    let stream = connector.connect("localhost".try_into()?, TcpStream::connect(address).await?).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request =
        Request::post(format!("/mutate?timeout={TIMEOUT:?}")).header("host", "localhost").body(review.to_string())?;
    let start = Instant::now();
    let answer = match tokio::time::timeout(TIMEOUT, sender.send_request(request)).await {
        Ok(response) => Some(response?.collect().await?.to_bytes().to_vec()),
        Err(_) => None,
    };
    Ok((answer, start.elapsed()))
}

fn parse(answer: Option<&[u8]>) -> Result<Value> {
    Ok(serde_json::from_slice::<Value>(answer.unwrap_or(b"{}"))?["response"].take())
}

fn describe(response: &Value) -> &'static str {
    match (response["allowed"].as_bool(), response.get("patch")) {
        (None, _) => "nothing",
        (Some(false), _) => "deny",
        (Some(true), Some(_)) => "allow, with a patch",
        (Some(true), None) => "allow, with no patch",
    }
}
