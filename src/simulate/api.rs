//! Routes the simulator's URLs, which are the payment API and the controls under `/_sim`.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Path, RawQuery, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{MethodRouter, any, get, post};
use axum::{Json, Router};
use http_body_util::LengthLimitError;

use super::dialect::Dialect;
use super::faults::Faults;
use super::gateway::Gateway;
use super::keys::Key;
use super::operation::{Operation, Write};
use super::params::Params;
use super::refusal::{Refusal, reshape_for_mercado_pago};
use super::search::Search;

const MAX_BODY: usize = 64 << 10;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);

type Shared = State<Arc<Gateway>>;
type ParseWrite = fn(Dialect, &Params) -> Result<Write, Refusal>;

pub fn router() -> Router {
    let faults = get(read_faults).post(set_faults).put(set_faults).delete(clear_faults).fallback(wrong_method);
    let refund: ParseWrite = |_, params| Write::refund(params);
    let mercado_pago = payments("/v1/payments", Dialect::MercadoPago).layer(map_response(reshape_for_mercado_pago));
    Router::new()
        .merge(payments("/v1/charges", Dialect::Charges))
        .merge(payments("/v1/payment_intents", Dialect::Intents))
        .merge(mercado_pago)
        .route("/v1/charges", search(None))
        .route("/v1/refunds", post(move |gateway, request| write(gateway, request, Dialect::Charges, refund)))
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

/// Returns the routes that create, fetch and search one API's payments.
fn payments(path: &str, dialect: Dialect) -> Router<Arc<Gateway>> {
    let look_up =
        async move |State(gateway): Shared, Path(id)| gateway.call(Operation::LookUp { dialect, id }, None).await;
    Router::new()
        .route(path, post(move |gateway, request| write(gateway, request, dialect, Write::charge)))
        .route(&format!("{path}/search"), search(Some(dialect)))
        .route(&format!("{path}/{{id}}"), get(look_up))
}

fn search(dialect: Option<Dialect>) -> MethodRouter<Arc<Gateway>> {
    get(async move |State(gateway): Shared, RawQuery(query): RawQuery| {
        let search = Search::parse(dialect, &Params::form(query.unwrap_or_default().as_bytes()));
        gateway.call(search.map_or_else(Operation::Refuse, Operation::Search), None).await
    })
}

async fn write(State(gateway): Shared, request: Request, dialect: Dialect, parse: ParseWrite) -> Response {
    match read_write(request, dialect, parse).await {
        Ok((write, key)) => gateway.call(Operation::Write(write), key).await,
        Err(refusal) => gateway.call(Operation::Refuse(refusal), None).await,
    }
}

/// Reads a write and its key. The body, with any card number in it, is dropped before this returns.
async fn read_write(request: Request, dialect: Dialect, parse: ParseWrite) -> Result<(Write, Option<Key>), Refusal> {
    let (head, body) = request.into_parts();
    let params = Params::parse(&read_body(body).await?)?;
    let key = idempotency_key(&head.headers, dialect.key_header())?;
    Ok((parse(dialect, &params)?, key.map(|text| Key::new(text, (head.uri.path(), &params)))))
}

fn idempotency_key<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>, Refusal> {
    let Some(value) = headers.get(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let text = str::from_utf8(value.as_bytes()).ok().filter(|text| text.len() <= Key::MAX_BYTES);
    let refusal = || Refusal::invalid(format!("{name} must be text of at most {} bytes.", Key::MAX_BYTES));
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

async fn unknown_operation(State(gateway): Shared) -> Response {
    let message = "Unknown URL. The simulator has /v1/charges, /v1/payment_intents, /v1/payments and /v1/refunds.";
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
