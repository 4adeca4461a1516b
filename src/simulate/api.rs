//! Routes the simulator's URLs, which are the payment API and the controls under `/_sim`.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{any, get, post};
use axum::{Json, Router};
use http_body_util::LengthLimitError;

use super::faults::Faults;
use super::gateway::Gateway;
use super::keys::Key;
use super::operation::Operation;
use super::params::Params;
use super::refusal::Refusal;

const MAX_BODY: usize = 64 << 10;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);

type Shared = State<Arc<Gateway>>;

pub fn router() -> Router {
    let faults = get(read_faults).post(set_faults).put(set_faults).delete(clear_faults).fallback(wrong_method);
    Router::new()
        .route("/v1/charges", post(|gateway, request| write(gateway, request, Operation::charge)))
        .route("/v1/refunds", post(|gateway, request| write(gateway, request, Operation::refund)))
        .route("/v1/charges/{id}", get(look_up))
        .method_not_allowed_fallback(unknown_operation)
        .fallback(unknown_operation)
        .route("/_sim/faults", faults)
        .route("/_sim/ledger", get(async |State(gateway): Shared| gateway.statement()).fallback(wrong_method))
        .route("/_sim", any(unknown_control))
        .route("/_sim/", any(unknown_control))
        .route("/_sim/{*rest}", any(unknown_control))
        .layer(map_response(add_request_id))
        .with_state(Arc::default())
}

async fn write(State(gateway): Shared, request: Request, parse: fn(&Params) -> Result<Operation, Refusal>) -> Response {
    let (operation, key) =
        read_write(request, parse).await.unwrap_or_else(|refusal| (Operation::Refuse(refusal), None));
    gateway.call(operation, key).await
}

/// Reads a write's operation and key. The body, with any card number in it, is dropped before this returns.
async fn read_write(
    request: Request,
    parse: fn(&Params) -> Result<Operation, Refusal>,
) -> Result<(Operation, Option<Key>), Refusal> {
    let (head, body) = request.into_parts();
    let params = Params::parse(&read_body(body).await?)?;
    let key = idempotency_key(&head.headers)?.map(|text| Key::new(text, (head.uri.path(), &params)));
    Ok((parse(&params)?, key))
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<&str>, Refusal> {
    let Some(value) = headers.get("idempotency-key").filter(|value| !value.is_empty()) else { return Ok(None) };
    let text = str::from_utf8(value.as_bytes()).ok().filter(|text| text.len() <= Key::MAX_BYTES);
    let refusal = || Refusal::invalid(format!("Idempotency-Key must be text of at most {} bytes.", Key::MAX_BYTES));
    text.map(Some).ok_or_else(refusal)
}

async fn read_body(body: Body) -> Result<Bytes, Refusal> {
    match tokio::time::timeout(UPLOAD_TIMEOUT, axum::body::to_bytes(body, MAX_BODY)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(error)) if error.source().is_some_and(|cause| cause.is::<LengthLimitError>()) => {
            Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", "The body is larger than 64 KiB."))
        }
        Ok(Err(_)) => Err(Refusal::invalid("The body is cut short or wrongly framed.")),
        Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "upload_timeout", "The body took too long to arrive.")),
    }
}

async fn look_up(State(gateway): Shared, Path(charge): Path<String>) -> Response {
    gateway.call(Operation::LookUp { charge }, None).await
}

async fn unknown_operation(State(gateway): Shared) -> Response {
    let message = "Unknown URL. The simulator has POST /v1/charges, GET /v1/charges/{id} and POST /v1/refunds.";
    gateway.call(Operation::Refuse(Refusal::missing(message)), None).await
}

async fn read_faults(State(gateway): Shared) -> Json<Faults> {
    Json(gateway.faults())
}

async fn set_faults(State(gateway): Shared, body: Body) -> Result<Json<Faults>, Refusal> {
    let faults = Faults::parse(&read_body(body).await?).map_err(Refusal::invalid)?;
    gateway.set_faults(faults);
    Ok(Json(faults))
}

async fn clear_faults(State(gateway): Shared) -> Json<Faults> {
    gateway.set_faults(Faults::default());
    Json(gateway.faults())
}

async fn unknown_control() -> Refusal {
    Refusal::missing("Unknown URL. The controls are /_sim/faults and /_sim/ledger.")
}

async fn wrong_method() -> Refusal {
    Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "Use a method from the Allow header.")
}

async fn add_request_id(mut response: Response) -> Response {
    if let Ok(id) = HeaderValue::try_from(format!("req_{:016x}", fastrand::u64(..))) {
        response.headers_mut().insert("request-id", id);
    }
    response
}
