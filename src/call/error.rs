//! The responses that breakerd makes itself.

use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER};
use hyper::{HeaderMap, Response, StatusCode};

use super::grpc;
use crate::clock;
use crate::http::payload::Payload;
use crate::journal::OriginalRequest;
use crate::policy::admission::Refusal;
use crate::policy::breaker::Blocked;
use crate::policy::code::{Code, Verdict};
use crate::policy::grpc::Status;
use crate::policy::health::CallOutcome;
use crate::policy::rate::Limited;
use crate::telemetry::{REPEAT_WARNING_AFTER, Throttle};
use crate::upstream::ConnectFailure;

pub const DELIVERY: HeaderName = HeaderName::from_static("breakerd-delivery");
const ERROR: HeaderName = HeaderName::from_static("breakerd-error");
const FIRST: HeaderName = HeaderName::from_static("breakerd-first");
const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");
const STRIPE_SHOULD_RETRY: HeaderName = HeaderName::from_static("stripe-should-retry");

#[derive(Clone, Copy, Debug)]
pub struct Error {
    pub(super) description: &'static Description,
    pub(super) outcome: CallOutcome,
    pub(super) retry_after: Option<Duration>,
    /// The write that this one repeats.
    pub(super) first: Option<OriginalRequest>,
}

/// Every text is fixed, so nothing from a request or an answer can reach an error.
#[derive(Debug)]
pub(super) struct Description {
    code: Code,
    /// With an error type of RFC 9209.
    proxy_status: &'static str,
    /// Goes into JSON as it is: no quotes and no backslashes. For gRPC, only ASCII and no percent sign.
    sentence: &'static str,
}

macro_rules! errors {
    ($($name:ident: $code:ident, $outcome:ident, $proxy_error:literal, $sentence:literal;)*) => {
        impl Error {
            $(pub const $name: Self = Self {
                description: &Description {
                    code: Code::$code,
                    proxy_status: concat!("breakerd; error=", $proxy_error),
                    sentence: $sentence,
                },
                outcome: CallOutcome::$outcome,
                retry_after: None,
                first: None,
            };)*

            #[cfg(test)]
            const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

errors! {
    CIRCUIT_OPEN: CircuitOpen, Blocked, "destination_unavailable",
        "The circuit for this route is open, so the request was not sent.";
    SENT_BEFORE: SentBefore, Ignored, "destination_unavailable",
        "This request was not sent, but an earlier one with the same idempotency key may have been.";
    KEY_UNCHECKED: KeyUnchecked, Ignored, "destination_unavailable",
        "This request was not sent, and breakerd can't tell just now whether an earlier one with the same idempotency key was.";
    DUPLICATE: Duplicate, Ignored, "http_request_denied",
        "This request was not sent, because an earlier one with the same idempotency key may have been, and the route refuses repeats.";
    NO_KEY: BadRequest, Ignored, "http_request_error",
        "This route refuses repeats, so a write needs an idempotency key. The request has none, and was not sent.";
    RATE_LIMITED: RateLimited, Ignored, "http_request_denied",
        "The rate_limit has no turn for this request within a second, so it was not sent.";
    TOO_MANY_CALLS: Overloaded, Ignored, "connection_limit_reached",
        "This route has as many calls in flight as max_in_flight, max_connections or max_memory allows, so the request was not sent.";
    TOO_MANY_CONNECTIONS: Overloaded, Ignored, "connection_limit_reached",
        "breakerd has as many connections open as max_connections or max_memory allows, so the request was not sent.";
    TOO_MUCH_BUFFERED: Overloaded, Ignored, "proxy_internal_error",
        "There is no room for this body within max_buffered, so the request was not sent.";
    OUT_OF_MEMORY: Overloaded, Ignored, "proxy_internal_error",
        "There is no room for this call within max_memory, so the request was not sent.";
    STOPPING: Overloaded, Ignored, "proxy_internal_error",
        "breakerd is stopping and could not wait for an answer, so the request was not sent.";
    OUT_OF_RESOURCES: Overloaded, Ignored, "proxy_internal_error",
        "breakerd is out of sockets or memory, so the request was not sent.";
    DNS_FAILED: ConnectFailed, Failure, "dns_error",
        "The upstream's name could not be resolved, so the request was not sent.";
    TCP_FAILED: ConnectFailed, Failure, "connection_refused",
        "No connection to the upstream could be opened, so the request was not sent.";
    CLOSED_AT_ONCE: ConnectFailed, Failure, "connection_terminated",
        "The upstream closed a new connection at once, so the request was not sent.";
    TUNNEL_FAILED: ConnectFailed, Failure, "connection_refused",
        "The egress proxy gave no tunnel to the upstream (breakerd's log says why), so the request was not sent.";
    TLS_FAILED: ConnectFailed, Failure, "tls_protocol_error",
        "The TLS handshake with the upstream failed (breakerd's log says why), so the request was not sent.";
    NO_HTTP2: ConnectFailed, Failure, "http_protocol_error",
        "The upstream did not start HTTP/2 on a new connection (breakerd's log says why), so the request was not sent.";
    STREAM_REFUSED: ConnectFailed, Failure, "connection_refused",
        "The upstream refused the stream, so the request was not processed.";
    CONNECT_TIMED_OUT: ConnectFailed, Failure, "connection_timeout",
        "Time ran out while connecting to the upstream, so the request was not sent.";
    USED_AS_PROXY: BadRequest, Ignored, "http_request_error",
        "breakerd is not a forward proxy: remove it from HTTP_PROXY and HTTPS_PROXY, and use its address as the gateway's base URL.";
    BAD_TARGET: BadRequest, Ignored, "http_request_error",
        "The path must start with a slash, fit in a URL, and have no . or .. segment.";
    UNPARSABLE: BadRequest, Ignored, "http_request_error",
        "The request is not valid HTTP/1.1, or its head is too large, so it was not sent. Percent-encode spaces, quotes, < and > in its path and query.";
    BAD_CODING: BadRequest, Ignored, "http_request_error",
        "The only Transfer-Encoding that can be relayed is chunked.";
    BROKEN_UPLOAD: BadRequest, Ignored, "http_request_error",
        "The request's body was malformed or cut off, so the request was not sent.";
    CALLER_LEFT: BadRequest, Ignored, "http_request_error",
        "The connection was closed first, so the request was not sent.";
    UPLOAD_TIMED_OUT: UploadTimeout, Ignored, "http_request_error",
        "The request stalled before it had all arrived, so it was not sent.";
    BODY_TOO_LARGE: BodyTooLarge, Ignored, "http_request_error",
        "The request's body is larger than max_request_body, so the request was not sent.";
    BODY_NEVER_FITS: BodyTooLarge, Ignored, "http_request_error",
        "The request's body is larger than max_buffered or max_memory has room for, so the request was not sent.";
    NO_ROUTE: NoRoute, Ignored, "destination_not_found",
        "No route matches this method and path, so the request was not sent.";
    TIMED_OUT: Timeout, Failure, "http_response_timeout",
        "The upstream did not answer in time, and may have acted on the request.";
    BOTH_SILENT: Timeout, Ignored, "http_response_timeout",
        "Neither the caller nor the upstream sent anything in time. The upstream may have acted on the request.";
    STOPPED: Timeout, Ignored, "proxy_internal_error",
        "breakerd is stopping, and has ended the stream. The upstream may have acted on the request.";
    CANCELLED: ConnectionLost, Ignored, "http_request_error",
        "The caller cancelled the call. The upstream may have acted on the request.";
    CUT_OFF: Timeout, Ignored, "http_response_timeout",
        "The call had hung and breakerd was out of connections, so it stopped waiting. The upstream may have acted on the request.";
    CONNECTION_LOST: ConnectionLost, Failure, "connection_terminated",
        "The connection to the upstream was lost, and it may have acted on the request.";
    BAD_RESPONSE: BadResponse, Failure, "http_protocol_error",
        "The upstream's answer could not be read as HTTP, and it may have acted on the request.";
}

impl From<Blocked> for Error {
    fn from(blocked: Blocked) -> Self {
        Self { retry_after: Some(blocked.retry_in), ..Self::CIRCUIT_OPEN }
    }
}

impl From<Limited> for Error {
    fn from(limited: Limited) -> Self {
        Self { retry_after: Some(limited.retry_in), ..Self::RATE_LIMITED }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Blocked(blocked) => blocked.into(),
            Refusal::Full => Self::TOO_MANY_CALLS,
        }
    }
}

impl From<ConnectFailure> for Error {
    fn from(failure: ConnectFailure) -> Self {
        match failure {
            ConnectFailure::Dns => Self::DNS_FAILED,
            ConnectFailure::Tcp => Self::TCP_FAILED,
            ConnectFailure::Tunnel => Self::TUNNEL_FAILED,
            ConnectFailure::Tls => Self::TLS_FAILED,
            ConnectFailure::Http2 => Self::NO_HTTP2,
            ConnectFailure::Timeout => Self::CONNECT_TIMED_OUT,
            ConnectFailure::Memory => Self::OUT_OF_MEMORY,
            ConnectFailure::Resources => Self::OUT_OF_RESOURCES,
        }
    }
}

impl Error {
    pub fn code(&self) -> Code {
        self.description.code
    }

    pub(super) fn is_cancellation(&self) -> bool {
        self.description.sentence == Self::CANCELLED.description.sentence
    }

    /// These refusals are breakerd's own doing, so its operator must hear which limit is behind them.
    pub(super) fn warn_if_overloaded(&self, route: Option<&str>) {
        static WARNING: Throttle = Throttle::new();
        if self.code() == Code::Overloaded && WARNING.allows(REPEAT_WARNING_AFTER) {
            tracing::warn!(route, cause = self.description.sentence, "calls are being refused as overloaded");
        }
    }

    /// `route` is JSON: a string, or `null`.
    pub fn response(self, route: &str) -> Response<Payload> {
        self.response_as(StatusCode::from_u16(self.code().status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), route)
    }

    pub fn response_as(self, status: StatusCode, route: &str) -> Response<Payload> {
        let (code, mut headers) = (self.code(), self.headers());
        headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("application/problem+json") });
        if status == StatusCode::SERVICE_UNAVAILABLE || code == Code::Duplicate {
            // Stripe's SDKs would turn an instant refusal into a second of retries.
            headers.insert(STRIPE_SHOULD_RETRY, const { HeaderValue::from_static("false") });
        }
        let mut response = Response::new(Payload { data: self.body(status, route).into(), trailers: None });
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    }

    /// Trailers-only: clients turn any other status than 200 into one of their own, and lose the verdict.
    pub(super) fn grpc_response(self) -> Response<Payload> {
        let mut response = Response::new(Payload::default());
        *response.headers_mut() = self.grpc_trailers();
        response.headers_mut().insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
        response
    }

    pub(super) fn grpc_trailers(self) -> HeaderMap {
        let mut trailers = self.headers();
        trailers.insert(grpc::STATUS, u16::from(Status::of_error(self.code()).code()).into());
        trailers.insert(grpc::MESSAGE, HeaderValue::from_static(self.description.sentence));
        if self.code().verdict() == Verdict::Unknown {
            // Stops a client whose retry policy names the status.
            trailers.insert(grpc::PUSHBACK, const { HeaderValue::from_static("-1") });
        }
        if let Some(Ok(first)) = self.first().map(HeaderValue::try_from) {
            trailers.insert(FIRST, first);
        }
        trailers
    }

    fn headers(self) -> HeaderMap {
        let Description { code, proxy_status, .. } = *self.description;
        let mut headers = HeaderMap::with_capacity(8);
        if let Some(wait) = self.retry_after {
            headers.insert(RETRY_AFTER, (wait.as_secs() + u64::from(wait.subsec_nanos() > 0)).max(1).into());
        }
        headers.insert(ERROR, HeaderValue::from_static(code.name()));
        headers.insert(DELIVERY, HeaderValue::from_static(code.verdict().name()));
        headers.insert(PROXY_STATUS, HeaderValue::from_static(proxy_status));
        headers
    }

    /// As JSON.
    fn first(self) -> Option<String> {
        let OriginalRequest { time, state, status } = self.first?;
        let time = clock::rfc3339(clock::from_unix_millis(time));
        Some(serde_json::json!({ "time": time, "state": state, "status": status }).to_string())
    }

    /// RFC 9457, with the members that gateways' SDKs look for: Stripe's `error` (without it the Node SDK takes a 503
    /// for a charge), Adyen's `errorCode` and PayPal's `name`.
    fn body(self, status: StatusCode, route: &str) -> String {
        let Description { code, sentence, .. } = *self.description;
        let (title, delivery, code) =
            (status.canonical_reason().unwrap_or_default(), code.verdict().name(), code.name());
        #[rustfmt::skip]
        let mut body = [
            r#"{"type":"about:blank","title":""#, title, r#"","status":"#, status.as_str(), r#","detail":""#, sentence,
            r#"","route":"#, route, r#","delivery":""#, delivery, r#"","message":""#, sentence,
            r#"","error":{"type":"api_error","code":""#, code, r#"","message":""#, sentence, r#"","delivery":""#, delivery,
            r#""},"errorCode":""#, code, r#"","name":""#, code, "\"}\n",
        ]
        .concat();
        let name = body.len() - code.len() - "\"}\n".len();
        body[name..].make_ascii_uppercase();
        if let Some(first) = self.first() {
            body.insert_str(body.len() - "}\n".len(), &format!(r#","first":{first}"#));
        }
        body
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn every_error_is_json_that_each_sdk_can_read() {
        for error in Error::ALL {
            let body: Value = serde_json::from_slice(&error.response("null").body().data).unwrap();
            let code = error.code();
            assert_eq!(body["status"], code.status());
            assert_eq!(body["error"]["code"], code.name());
            assert_eq!(body["error"]["message"], error.description.sentence);
            assert_eq!(body["errorCode"], code.name());
            assert_eq!(body["name"], code.name().to_uppercase());
            assert!(!error.grpc_trailers()[grpc::MESSAGE].to_str().unwrap().contains('%'));
        }
    }

    #[test]
    fn retry_after_rounds_up_to_at_least_a_second() {
        for (millis, seconds) in [(0, "1"), (1000, "1"), (1001, "2")] {
            let error = Error::from(Blocked { retry_in: Duration::from_millis(millis) });
            assert_eq!(error.response("null").headers()[RETRY_AFTER], seconds);
        }
    }
}
