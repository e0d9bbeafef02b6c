//! Asks a failopen's admin port.

use std::error::Error;
use std::net::SocketAddr;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::{Request, StatusCode};
use tokio::net::TcpStream;

use super::connection::Connection;

pub(crate) type AdminError = Box<dyn Error + Send + Sync>;

pub(crate) async fn get(address: SocketAddr, path: &str) -> Result<(StatusCode, Bytes), AdminError> {
    let mut connection = Connection::over(TcpStream::connect(address).await?, false, Default::default()).await?;
    let request = Request::get(path).header("host", address.to_string()).body(String::new())?;
    let (head, body) = connection.send(request).await.map_err(|failure| failure.error)?.into_parts();
    Ok((head.status, Limited::new(body, 4 << 20).collect().await?.to_bytes()))
}
