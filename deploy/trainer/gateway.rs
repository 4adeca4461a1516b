//! Gateways that send the response that each request asks for.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::stream;
use h2::server::SendResponse;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use test_kit::Authority;
use test_kit::http2::offering;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::Result;
use crate::caller::discard;
use crate::traffic::{ANSWER, BREAK_OFF, GRPC, document};

/// A gateway closes an HTTP/1.1 connection after this many calls, on average.
const CALLS_A_CONNECTION: u32 = 500;

pub struct Gateways {
    /// This gateway speaks HTTP/1.1 or HTTP/2, whichever ALPN chooses.
    pub https: SocketAddr,
    pub http: SocketAddr,
    /// This gateway speaks HTTP/2 with prior knowledge.
    pub h2c: SocketAddr,
    /// This authority signed the certificate of the `https` gateway.
    pub authority: Authority,
}

impl Gateways {
    pub async fn start() -> Result<Self> {
        let authority = Authority::generate();
        let tls = offering(&["h2", "http/1.1"], authority.server("127.0.0.1"));
        let acceptor = TlsAcceptor::from(Arc::new(tls));
        Ok(Self {
            https: listen(move |stream| serve_tls(acceptor.clone(), stream)).await?,
            http: listen(serve_http1).await?,
            h2c: listen(serve_http2).await?,
            authority,
        })
    }
}

async fn listen<Serving>(serve: impl Fn(TcpStream) -> Serving + Send + 'static) -> Result<SocketAddr>
where
    Serving: Future<Output = Result<()>> + Send + 'static,
{
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            if stream.set_nodelay(true).is_ok() {
                tokio::spawn(serve(stream));
            }
        }
    });
    Ok(address)
}

async fn serve_tls(acceptor: TlsAcceptor, stream: TcpStream) -> Result<()> {
    let stream = acceptor.accept(stream).await?;
    if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        serve_http2(stream).await
    } else {
        serve_http1(stream).await
    }
}

async fn serve_http1(stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let service = service_fn(|request| async { serve_request(request).await.map_err(io::Error::other) });
    Ok(http1::Builder::new().serve_connection(TokioIo::new(stream), service).await?)
}

async fn serve_request(request: Request<Incoming>) -> Result<Response<BoxBody<Bytes, Infallible>>> {
    let (head, body) = request.into_parts();
    body.collect().await?;
    let (mut response, pieces) = planned_response(&head.headers).await?;
    if fastrand::u32(..CALLS_A_CONNECTION) == 0 {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    let frames = pieces.into_iter().map(|piece| Ok(Frame::data(piece)));
    Ok(response.map(|()| BoxBody::new(StreamBody::new(stream::iter(frames)))))
}

async fn serve_http2(stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let mut builder = h2::server::Builder::new();
    builder.max_concurrent_streams(100).initial_connection_window_size(16 << 20);
    let mut connection = builder.handshake(stream).await?;
    while let Some(accepted) = connection.accept().await {
        let (request, respond) = accepted?;
        tokio::spawn(serve_stream(request, respond));
    }
    Ok(())
}

async fn serve_stream(request: Request<h2::RecvStream>, mut respond: SendResponse<Bytes>) -> Result<()> {
    let (head, body) = request.into_parts();
    discard(body).await?;
    let (response, pieces) = planned_response(&head.headers).await?;
    let mut body = respond.send_response(response, false)?;
    let count = pieces.len();
    let is_grpc = is_grpc(&head.headers);
    for (index, piece) in pieces.into_iter().enumerate() {
        body.send_data(piece, !is_grpc && index + 1 == count)?;
    }
    if is_grpc {
        // One call in twenty gets FAILED_PRECONDITION, which is how a decline looks in gRPC.
        let status = HeaderValue::from(if fastrand::u8(..20) == 0 { 9 } else { 0 });
        body.send_trailers(HeaderMap::from_iter([("grpc-status".try_into()?, status)]))?;
    }
    Ok(())
}

fn is_grpc(request: &HeaderMap) -> bool {
    request.get(CONTENT_TYPE).is_some_and(|value| value == GRPC)
}

/// Returns the head and the pieces of the response that a request asks for. An error makes the gateway break off the
/// connection or the stream.
async fn planned_response(request: &HeaderMap) -> Result<(Response<()>, Vec<Bytes>)> {
    // An export of spans asks for nothing.
    let Some(asked) = request.get(ANSWER) else { return Ok((Response::new(()), Vec::new())) };
    let words: Vec<_> = asked.to_str()?.split(' ').collect();
    let [status, size, count] = words[..] else { return Err("unreadable request".into()) };
    let (status, size, count): (u16, usize, usize) = (status.parse()?, size.parse()?, count.parse()?);
    if status == BREAK_OFF {
        return Err("asked to break off".into());
    }
    // Some responses are delayed, so that they don't all come in the order of their calls.
    if fastrand::u8(..16) == 0 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let is_grpc = is_grpc(request);
    let mut response = Response::builder().status(status);
    let piece = document(size / count, is_grpc);
    if !is_grpc {
        if count == 1 {
            response = response.header(CONTENT_LENGTH, piece.len());
        }
        response = response
            .header("date", httpdate::fmt_http_date(SystemTime::now()))
            .header("cache-control", "no-cache, no-store")
            .header("strict-transport-security", "max-age=63072000; includeSubDomains")
            .header("request-id", format!("req_{:x}", fastrand::u64(..)));
    }
    let response = response.header(CONTENT_TYPE, if is_grpc { GRPC } else { "application/json" }).body(())?;
    Ok((response, vec![piece; count]))
}
