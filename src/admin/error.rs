//! The admin port's error responses.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::WWW_AUTHENTICATE;
use axum::response::{IntoResponse, Response};

use crate::config::closest;
use crate::route::Routing;

pub type ApiResult<T> = Result<T, ApiError>;

/// A status and a message, which is sent as `{"error": message}`.
#[derive(Clone)]
pub struct ApiError(pub StatusCode, pub String);

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let Self(status, message) = self;
        let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(serde_json::json!({ "error": message }))).into_response()
    }
}

pub fn bad_request(message: impl Into<String>) -> ApiError {
    ApiError(StatusCode::BAD_REQUEST, message.into())
}

pub fn not_found(message: impl Into<String>) -> ApiError {
    ApiError(StatusCode::NOT_FOUND, message.into())
}

pub fn unavailable(message: &str) -> ApiError {
    ApiError(StatusCode::SERVICE_UNAVAILABLE, message.into())
}

/// Returns the error for a change that took effect on this replica, but has not reached the fleet.
pub fn only_on_this_replica() -> ApiError {
    unavailable("done on this replica only: the fleet could not be reached, and will be told when it can")
}

/// Returns the error for an unknown route, with a hint at the name that was meant.
pub fn no_such_route(name: &str, routing: &Routing) -> ApiError {
    let names = || routing.routes.iter().map(|route| &*route.config.name);
    let hint = match closest(name, names()) {
        Some(near) => format!("did you mean {near:?}?"),
        None if routing.routes.len() <= 20 => format!("the routes are {}", names().collect::<Vec<_>>().join(", ")),
        None => "/internal/circuit-breaker lists them".to_owned(),
    };
    not_found(format!("no such route: {hint}"))
}
