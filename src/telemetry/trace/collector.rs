//! OTLP over HTTP. Nothing that the collector says is logged but its status: it may quote a header.

use std::error::Error;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, RETRY_AFTER, USER_AGENT};
use hyper::{HeaderMap, Method, Request, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::time::timeout;

use super::otlp::{Encoding, Export};
use crate::config::{Tls, Url};
use crate::http::causes;

const LONGEST_ANSWER: usize = 64 << 10;
const GRPC_PORT: u16 = 4317;

pub struct Endpoint {
    /// All of it that may be shown.
    pub origin: Url,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub encoding: Encoding,
    pub gzip: bool,
    pub timeout: Duration,
    pub ca_file: Option<PathBuf>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
}

pub struct Collector {
    endpoint: Endpoint,
    /// Made again after a failure, which is when renewed certificates are read.
    transport: Option<Transport>,
}

enum Transport {
    Plain(Client<HttpConnector, Full<Bytes>>),
    Tls(Client<HttpsConnector<HttpConnector>, Full<Bytes>>),
}

pub struct Failure {
    pub cause: String,
    /// The same batch may yet be taken.
    pub may_pass: bool,
    pub retry_after: Option<Duration>,
}

impl Failure {
    fn passing(cause: String) -> Self {
        Self { cause, may_pass: true, retry_after: None }
    }

    fn of(error: &(dyn Error + 'static)) -> Self {
        Self::passing(causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }
}

impl Collector {
    pub fn new(mut endpoint: Endpoint) -> Self {
        let headers = &mut endpoint.headers;
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(endpoint.encoding.content_type()));
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(concat!("breakerd/", env!("CARGO_PKG_VERSION"))));
        if endpoint.gzip {
            headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        Self { endpoint, transport: None }
    }

    pub fn likely_cause(&self) -> Option<&'static str> {
        (self.endpoint.uri.port_u16() == Some(GRPC_PORT)).then_some("that port is for gRPC: OTLP over HTTP is on 4318")
    }

    pub fn encode(&self, export: Export) -> Bytes {
        let plain = self.endpoint.encoding.encode(&export);
        if !self.endpoint.gzip {
            return plain.into();
        }
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(&plain).and_then(|()| gzip.finish()).expect("a vector takes every write").into()
    }

    /// Gives the number of spans that the collector rejected.
    pub async fn send(&mut self, body: Bytes) -> Result<u64, Failure> {
        let transport = self.transport.take().map_or_else(|| self.connect(), Ok)?;
        let answered = timeout(self.endpoint.timeout, self.post(&transport, body)).await;
        let rejected = answered.map_err(|_| Failure::passing("the collector did not answer in time".to_owned()))??;
        self.transport = Some(transport);
        Ok(rejected)
    }

    fn connect(&self) -> Result<Transport, Failure> {
        let Endpoint { origin, ca_file, client_cert, client_key, .. } = &self.endpoint;
        let (client, mut tcp) = (Client::builder(TokioExecutor::new()), HttpConnector::new());
        tcp.set_nodelay(true);
        if !origin.is_https() {
            return Ok(Transport::Plain(client.build(tcp)));
        }
        tcp.enforce_http(false);
        let tls = Tls::from_files(origin, ca_file.as_deref(), client_cert.as_deref(), client_key.as_deref());
        let tls = crate::tls::connector(&tls.map_err(Failure::passing)?).config().clone();
        Ok(Transport::Tls(client.build(HttpsConnector::from((tcp, tls)))))
    }

    async fn post(&self, transport: &Transport, body: Bytes) -> Result<u64, Failure> {
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.endpoint.uri.clone();
        *request.headers_mut() = self.endpoint.headers.clone();
        let answer = match transport {
            Transport::Plain(client) => client.request(request),
            Transport::Tls(client) => client.request(request),
        };
        let (head, body) = answer.await.map_err(|error| Failure::of(&error))?.into_parts();
        if !head.status.is_success() {
            let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            return Err(Failure {
                cause: format!("the collector answered {}", head.status.as_u16()),
                may_pass: matches!(head.status.as_u16(), 429 | 502..=504),
                retry_after: seconds.map(Duration::from_secs),
            });
        }
        let body = Limited::new(body, LONGEST_ANSWER).collect().await;
        Ok(body.ok().and_then(|body| self.endpoint.encoding.rejected_spans(&body.to_bytes())).unwrap_or(0))
    }
}
