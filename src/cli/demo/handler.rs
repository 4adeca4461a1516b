//! The demo's reconcile handler, which looks each doubt up at the simulator.

use std::io;
use std::net::Ipv4Addr;

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::http::get;
use crate::cli::client::{segment, url_of};
use crate::net;

/// Starts the handler on a free port, and returns its URL.
pub async fn start(gateway: &str) -> io::Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let url = format!("{}/reconcile", url_of(listener.local_addr()?));
    let router = Router::new().route("/reconcile", post(answer)).with_state(gateway.to_owned());
    tokio::spawn(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(net::PAUSE_AFTER_ERROR).await;
                continue;
            };
            let service = TowerToHyperService::new(router.clone());
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    Ok(url)
}

async fn answer(State(gateway): State<String>, Json(doubt): Json<Value>) -> Json<Value> {
    // A real service requeues its order when `not_made` is delivered. The demo has no queue, so it only accepts that.
    if doubt["resolution"].is_object() {
        return Json(json!({}));
    }
    let Some(order) = doubt["reference"].as_str() else {
        return Json(json!({ "outcome": "unknown", "note": "the payment has no order_id" }));
    };
    let found = get::<Value>(&gateway, &format!("/v1/charges?order_id={}", segment(order))).await;
    let (outcome, note) = match found.as_ref().ok().and_then(|found| found["data"].as_array()).map(Vec::as_slice) {
        None => ("unknown", "the look-up failed"),
        Some([]) => ("not_made", "the gateway has no such charge"),
        Some([charge]) => {
            (if charge["paid"] == true { "made" } else { "declined" }, charge["id"].as_str().unwrap_or_default())
        }
        Some(_) => ("unknown", "several charges have this order_id"),
    };
    Json(json!({ "outcome": outcome, "note": note }))
}
