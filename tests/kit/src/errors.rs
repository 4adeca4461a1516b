//! What every error of breakerd's own must look like.

use serde_json::json;

use super::Message;

/// Checks an error's status, headers and body, and returns the sentence in its `detail`.
#[track_caller]
pub fn assert_error(error: &Message, code: &str, route: Option<&str>) -> String {
    let (status, title, delivery) = match code {
        "circuit_open" | "connect_failed" | "overloaded" | "rate_limited" => (503, "Service Unavailable", "not_sent"),
        "sent_before" | "key_unchecked" => (503, "Service Unavailable", "unknown"),
        "duplicate" => (409, "Conflict", "unknown"),
        "bad_request" => (400, "Bad Request", "not_sent"),
        "upload_timeout" => (408, "Request Timeout", "not_sent"),
        "body_too_large" => (413, "Payload Too Large", "not_sent"),
        "no_route" => (501, "Not Implemented", "not_sent"),
        "timeout" | "connection_lost" | "bad_response" => (504, "Gateway Timeout", "unknown"),
        _ => panic!("{code} is not an error code"),
    };
    assert_eq!((error.status(), error.header("breakerd-error")), (status, Some(code)), "{error:?}");
    assert_eq!(error.header("breakerd-delivery"), Some(delivery), "{error:?}");
    assert_eq!(error.header("content-type"), Some("application/problem+json"), "{error:?}");
    assert!(error.header("proxy-status").is_some_and(|value| value.starts_with("breakerd; error=")), "{error:?}");
    assert_eq!(error.header("stripe-should-retry"), matches!(status, 409 | 503).then_some("false"), "{error:?}");
    if code == "circuit_open" {
        assert!(error.header("retry-after").is_some_and(|seconds| seconds.parse::<u32>().unwrap() >= 1), "{error:?}");
    }

    let mut body = error.json();
    assert_eq!(body.as_object_mut().unwrap().remove("first").is_some(), code == "duplicate", "{error:?}");
    let sentence = body["detail"].as_str().filter(|sentence| !sentence.is_empty()).expect("a sentence");
    let expected = json!({
        "type": "about:blank", "title": title, "status": status, "detail": sentence, "route": route,
        "delivery": delivery, "message": sentence, "errorCode": code, "name": code.to_uppercase(),
        "error": { "type": "api_error", "code": code, "message": sentence, "delivery": delivery },
    });
    assert_eq!(body, expected);
    sentence.to_owned()
}
