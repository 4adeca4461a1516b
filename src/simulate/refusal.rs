//! Builds errors in the shape that Stripe's SDKs read. No error repeats a parameter, which may hold a card number.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Refusal {
    #[serde(skip)]
    status: StatusCode,
    #[serde(rename = "type")]
    kind: &'static str,
    code: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    param: Option<&'static str>,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, kind: "invalid_request_error", code, message: message.into(), param: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    /// Returns the error for one bad parameter. Its message is `name` followed by `rule`, as in "amount is required".
    pub fn param(name: &'static str, code: &'static str, rule: &str) -> Self {
        Self { param: Some(name), ..Self::new(StatusCode::BAD_REQUEST, code, format!("{name} {rule}.")) }
    }

    pub fn missing(message: &'static str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "resource_missing", message)
    }

    pub fn idempotency(status: StatusCode, code: &'static str, message: &'static str) -> Self {
        Self { kind: "idempotency_error", ..Self::new(status, code, message) }
    }

    pub fn gateway(status: StatusCode, code: &'static str, message: &'static str) -> Self {
        Self { kind: "api_error", ..Self::new(status, code, message) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "error": self }))).into_response()
    }
}
