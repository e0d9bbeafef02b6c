//! Many callers that speak only h2.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::task::JoinSet;

use crate::support::http::Message;
use crate::support::pki;

/// Every connection is open before the first call, and makes its calls one after another.
pub fn call(port: u16, connections: usize, calls_each: usize, body: Vec<u8>) -> Vec<Message> {
    let body = Bytes::from(body);
    let call = |mut sender: SendRequest<Full<Bytes>>| {
        let body = body.clone();
        async move {
            let mut replies = Vec::new();
            for _ in 0..calls_each {
                let request = hyper::Request::post("https://localhost/mutate?timeout=120s").body(body.clone().into());
                let response = sender.send_request(request.unwrap()).await.unwrap();
                let status = response.status().as_u16();
                replies.push(Message::response(status, response.collect().await.unwrap().to_bytes()));
            }
            replies
        }
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let senders: JoinSet<_> = (0..connections).map(|_| connect(port)).collect();
        senders.join_all().await.into_iter().map(call).collect::<JoinSet<_>>().join_all().await.concat()
    })
}

async fn connect(port: u16) -> SendRequest<Full<Bytes>> {
    let mut config = (**pki::CLIENT).clone();
    config.alpn_protocols = vec![b"h2".to_vec()];
    let stream = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), stream);
    let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream.await.unwrap())).await.unwrap();
    tokio::spawn(connection);
    sender
}
