//! Many calls at once over h2.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::task::JoinSet;

use crate::support::http::Message;
use crate::support::pki;

/// Every connection is open before the first call, so that none is spliced.
pub fn call(port: u16, connections: usize, streams: usize, body: Vec<u8>) -> Vec<Message> {
    let (body, mut calls) = (Bytes::from(body), JoinSet::new());
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let senders: JoinSet<_> = (0..connections).map(|_| connect(port)).collect();
        for mut sender in senders.join_all().await.into_iter().flat_map(|sender| vec![sender; streams]) {
            let request = hyper::Request::post("https://localhost/mutate?timeout=120s").body(body.clone().into());
            calls.spawn(async move {
                let response = sender.send_request(request.unwrap()).await.unwrap();
                Message::response(response.status().as_u16(), response.collect().await.unwrap().to_bytes())
            });
        }
        calls.join_all().await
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
