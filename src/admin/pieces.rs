//! Sends a response that grows with the number of routes a piece at a time. It is never whole in memory, and other
//! requests are served between its pieces.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use serde::Serialize;

use crate::call::Proxy;
use crate::route::Route;

const PIECE_BYTES: usize = 32 << 10;

/// A part of a response. Each call appends a little of it to the text, and returns whether any is left.
pub type Part = Box<dyn FnMut(&mut String) -> bool + Send>;

pub fn text(fixed: String) -> Part {
    Box::new(move |text| {
        *text += &fixed;
        false
    })
}

/// Returns a part that has what `write` appends for each route, in the order of their names.
///
/// It finds its place by name in whichever routes are in force, so that a slow reader keeps no old ones in memory.
pub fn each_route(proxy: &Arc<Proxy>, mut write: impl FnMut(&mut String, &Route) + Send + 'static) -> Part {
    let (proxy, mut last) = (proxy.clone(), None::<Arc<str>>);
    Box::new(move |text| {
        let routes = &proxy.routing.load().routes;
        let done = routes.partition_point(|route| Some(&route.config.name) <= last.as_ref());
        for route in &routes[done..] {
            write(text, route);
            if text.len() >= PIECE_BYTES {
                last = Some(route.config.name.clone());
                return true;
            }
        }
        false
    })
}

/// Returns a part that has what `write` appends for each item.
pub fn each<T: Send + 'static>(items: Vec<T>, mut write: impl FnMut(&mut String, T) + Send + 'static) -> Part {
    let mut items = items.into_iter();
    Box::new(move |text| items.next().map(|item| write(text, item)).is_some())
}

/// Writes the items of a JSON array or the members of an object, with commas between them.
#[derive(Default)]
pub struct JsonList {
    has_items: bool,
}

impl JsonList {
    pub fn item(&mut self, text: &mut String, item: &impl Serialize) {
        if std::mem::replace(&mut self.has_items, true) {
            text.push(',');
        }
        *text += &json(item);
    }

    pub fn member(&mut self, text: &mut String, name: &str, value: &impl Serialize) {
        self.item(text, &name);
        text.push(':');
        *text += &json(value);
    }
}

/// Returns a value's JSON. The admin port's types have only strings as keys, so this can't fail.
pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

pub fn json_response(parts: Vec<Part>) -> Response {
    response("application/json", parts)
}

/// Returns a response that has these parts in order. If it fits in one piece, it has a `Content-Length`.
pub fn response(content_type: &'static str, parts: Vec<Part>) -> Response {
    let mut parts = parts.into_iter().peekable();
    let mut pieces = std::iter::from_fn(move || {
        let mut text = String::new();
        while let Some(part) = parts.peek_mut().filter(|_| text.len() < PIECE_BYTES) {
            if !part(&mut text) {
                parts.next();
            }
        }
        (!text.is_empty()).then_some(text)
    });
    let first = pieces.next().unwrap_or_default();
    let body = if first.len() < PIECE_BYTES {
        Body::from(first)
    } else {
        Body::from_stream(stream::iter(std::iter::once(first).chain(pieces)).then(async |piece| {
            tokio::task::yield_now().await;
            Ok::<_, Infallible>(piece)
        }))
    };
    ([(CONTENT_TYPE, content_type)], body).into_response()
}
