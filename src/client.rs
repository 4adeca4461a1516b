//! The HTTP client for breakerd's own requests, to a trace collector or to the service's reconcile handler.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::{HeaderMap, Method, Request, Response, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::config::Tls;
use crate::http::causes;

/// The most bytes of a response that are read.
const LONGEST_RESPONSE: usize = 64 << 10;

/// This client follows no redirect, and uses no proxy from the environment.
pub enum HttpClient {
    Plain(Client<HttpConnector, Full<Bytes>>),
    Tls(Client<HttpsConnector<HttpConnector>, Full<Bytes>>),
}

impl HttpClient {
    pub fn new(tls: Option<&Tls>, idle_timeout: Duration) -> Self {
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(idle_timeout).http1_max_buf_size(LONGEST_RESPONSE);
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        let Some(tls) = tls else { return Self::Plain(client.build(tcp)) };
        tcp.enforce_http(false);
        Self::Tls(client.build(HttpsConnector::from((tcp, crate::tls::connector(tls).config().clone()))))
    }

    /// Sends a POST, and returns once the response's head has arrived. The error names each cause, and not the URL.
    pub async fn post(&self, uri: &Uri, headers: &HeaderMap, body: Bytes) -> Result<Response<Incoming>, String> {
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = uri.clone();
        *request.headers_mut() = headers.clone();
        let response = match self {
            Self::Plain(client) => client.request(request),
            Self::Tls(client) => client.request(request),
        };
        response.await.map_err(|error| causes(&error).map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }
}

/// Reads a response's body. Returns `None` if it breaks off or is larger than 64 KiB.
pub async fn read_body(body: Incoming) -> Option<Bytes> {
    Some(Limited::new(body, LONGEST_RESPONSE).collect().await.ok()?.to_bytes())
}
