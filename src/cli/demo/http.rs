//! Makes the demo's calls to the sidecar and the simulator.

use bytes::Bytes;
use hyper::{Request, Response, StatusCode};
use serde::de::DeserializeOwned;

use crate::cli::client;
use crate::cli::output::Failure;

pub async fn post(base: &str, path: &str, body: &str) -> Result<Response<Bytes>, Failure> {
    let response = client::send(Request::post(format!("{base}{path}")), body).await;
    response.map_err(|cause| Failure::new(format!("POST {base}{path}: {cause}")))
}

pub async fn get<T: DeserializeOwned>(base: &str, path: &str) -> Result<T, Failure> {
    let response = client::send(Request::get(format!("{base}{path}")), "").await;
    let read = response.and_then(|response| match response.status() {
        StatusCode::OK => serde_json::from_slice(response.body()).map_err(|cause| cause.to_string()),
        other => Err(other.to_string()),
    });
    read.map_err(|cause| Failure::new(format!("GET {base}{path}: {cause}")))
}
