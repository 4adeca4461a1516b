//! Builds errors in the shapes that gateways' SDKs read. No error repeats a parameter, which may hold a card number.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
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

    pub fn required(name: &'static str) -> Self {
        Self::param(name, "parameter_missing", "is required")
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
    /// Returns the error in Stripe's shape. The response also carries the refusal, for [`reshape_for_mercado_pago`].
    fn into_response(self) -> Response {
        let body = Json(json!({ "error": self }));
        (self.status, Extension(self), body).into_response()
    }
}

/// Gives an error Mercado Pago's shape, and leaves any other response as it is.
pub async fn reshape_for_mercado_pago(mut response: Response) -> Response {
    let Some(refusal) = response.extensions_mut().remove::<Refusal>() else { return response };
    let is_key_in_use = refusal.kind == "idempotency_error" && refusal.status == StatusCode::CONFLICT;
    let status = if is_key_in_use { StatusCode::LOCKED } else { refusal.status };
    let body = json!({ "message": refusal.message, "error": refusal.code, "status": status.as_u16(), "cause": [] });
    (status, response.into_parts().0.headers, body.to_string()).into_response()
}
