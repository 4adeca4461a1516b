//! Server-sent events: the recent changes of state, and then each one as it happens.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};

use super::{Admin, refusal};
use crate::clock;
use crate::telemetry::events::CircuitEvent;

/// Keeps proxies from closing a quiet stream, and finds a listener that has gone.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// Begins each id, since the numbers start again after a restart.
static THIS_RUN: LazyLock<String> = LazyLock::new(|| format!("{:x}-", jiff::Timestamp::now().as_millisecond()));

pub async fn stream(State(admin): State<Arc<Admin>>, headers: HeaderMap) -> Response {
    let Ok(place) = admin.streams.clone().try_acquire_owned() else {
        return refusal(StatusCode::SERVICE_UNAVAILABLE, "too many event streams are open");
    };
    let events = admin.proxy.common.events.subscribe();
    let heard = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.strip_prefix(&*THIS_RUN)?.parse().ok());
    let heard = heard.filter(|&id| id <= events.borrow().latest_id()).unwrap_or(0);
    let live = stream::unfold((events, heard, place), async |(mut events, heard, place)| {
        let news = tokio::time::timeout(HEARTBEAT, events.wait_for(|events| events.latest_id() > heard)).await;
        let (text, heard) = match news.ok().and_then(Result::ok) {
            Some(news) => (news.after(heard).map(encode).collect(), news.latest_id()),
            None => (": no change\n\n".to_owned(), heard),
        };
        Some((text, (events, heard, place)))
    });
    let body = stream::iter([": changes of state\n\n".to_owned()]).chain(live).map(Ok::<_, Infallible>);
    ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-store")], Body::from_stream(body)).into_response()
}

fn encode(CircuitEvent { id, time, route, from, to, reason }: &CircuitEvent) -> String {
    let (time, reason) = (clock::rfc3339(*time), reason.to_string());
    let json = serde_json::json!({ "time": time, "route": route, "from": from, "to": to, "reason": reason });
    format!("id: {}{id}\ndata: {json}\n\n", *THIS_RUN)
}
