//! Puts the real proxy in front of a webhook that misbehaves, and shows what the apiserver would receive.

#[path = "webhook/misbehave.rs"]
mod misbehave;

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::Request;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RULES: &str = "[{paths: [/mutate], policy: Ignore, mark: true}]";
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
    let admin = TcpListener::bind("127.0.0.1:0").await?.local_addr()?;
    let proxy = failopen::harness::spawn(&[
        ("FAILOPEN_UPSTREAM", &format!("https://{webhook}")),
        ("FAILOPEN_TLS_CERT", &cert.to_string_lossy()),
        ("FAILOPEN_TLS_KEY", &key.to_string_lossy()),
        ("FAILOPEN_RULES", RULES),
        ("FAILOPEN_LISTEN_ADDR", "127.0.0.1:0"),
        ("FAILOPEN_ADMIN_ADDR", &admin.to_string()),
    ])?;

    let mut roots = RootCertStore::empty();
    roots.add(pair.cert.der().clone())?;
    let builder =
        ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions()?;
    let connector = TlsConnector::from(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()));

    println!("Creating a pod, with a timeout of {TIMEOUT:?} and the rules {RULES}:\n");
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
    println!("\nfailopen status begins:");
    let status = failopen::harness::status(admin).await?;
    status.iter().take_while(|line| *line != "Settings").for_each(|line| println!("{line}"));
    Ok(())
}

/// Sends a review as the apiserver would. There is no answer if the time runs out.
async fn ask(connector: &TlsConnector, address: SocketAddr, case: &str) -> Result<(Option<Vec<u8>>, Duration)> {
    let review = json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": {
        "uid": case,
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "operation": "CREATE",
        "namespace": "shop",
        "object": {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "generateName": "web-5d4f-",
                "labels": {"misbehave": case},
                "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d4f", "uid": "1", "controller": true}],
            },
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

fn describe(response: &Value) -> String {
    let patch = response["patch"].as_str().and_then(|patch| BASE64_STANDARD.decode(patch).ok());
    let first = patch.and_then(|patch| Some(serde_json::from_slice::<Value>(&patch).ok()?[0].take()));
    match (response["allowed"].as_bool(), first) {
        (None, _) => "nothing".to_owned(),
        (Some(false), _) => "deny".to_owned(),
        (_, Some(mark)) if mark["path"] == "/metadata/labels/failopen~1skipped" => {
            format!("allow, marked failopen/skipped={}", mark["value"].as_str().unwrap_or_default())
        }
        (_, Some(_)) => "allow, with a patch".to_owned(),
        (_, None) => "allow, with no patch".to_owned(),
    }
}
