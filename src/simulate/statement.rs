//! The ledger as JSON, written an entry at a time so that a slow reader doesn't hold megabytes of it.

use std::convert::Infallible;
use std::iter;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use hyper::body::Frame;
use serde_json::{Value, json};

use super::ledger::Ledger;

pub fn response(calls: &Value, ledger: &Ledger) -> Response {
    let (totals, evicted) = (json!(ledger.totals), ledger.evicted);
    let opening = format!(r#"{{"calls":{calls},"totals":{totals},"evicted":{evicted},"entries":["#);
    let separators = iter::once("").chain(iter::repeat(","));
    let entries = separators.zip(ledger.entries()).map(|(separator, entry)| format!("{separator}\n{}", json!(entry)));
    let pieces = iter::once(opening).chain(entries).chain(iter::once("\n]}\n".to_owned()));
    ([(CONTENT_TYPE, "application/json")], Body::new(Pieces(pieces))).into_response()
}

struct Pieces<I>(I);

impl<I: Iterator<Item = String> + Unpin> HttpBody for Pieces<I> {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(|piece| Ok(Frame::data(piece.into()))))
    }
}
