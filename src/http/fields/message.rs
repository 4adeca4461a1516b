//! Finds a field's values in a request or a response.

use std::borrow::Cow;
use std::sync::OnceLock;

use encoding_rs::UTF_8;
use hyper::{HeaderMap, Uri};
use percent_encoding::percent_decode_str;

use super::body::{Body, MAX_BYTES, Unreadable, decode};
use super::{Field, form};

/// A request or a response from which fields are read. Its body is decoded once, and only if a field needs it.
pub struct Message<'a> {
    headers: &'a HeaderMap,
    uri: Option<&'a Uri>,
    sent: &'a [u8],
    /// A body of more bytes than this is not read.
    limit: usize,
    body: OnceLock<Result<Body<'a>, Unreadable>>,
}

/// Why a message has no value for a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absent {
    Missing,
    /// The field is in a body that is too large to read, or whose encoding breakerd can't undo.
    BodyUnreadable,
}

impl<'a> Message<'a> {
    /// Wraps a message. `uri` is the target as the caller sent it, before any rewrite, or `None` for a response.
    pub fn new(headers: &'a HeaderMap, uri: Option<&'a Uri>, body: &'a [u8]) -> Self {
        Self::with_limit(headers, uri, body, MAX_BYTES)
    }

    pub(super) fn with_limit(headers: &'a HeaderMap, uri: Option<&'a Uri>, body: &'a [u8], limit: usize) -> Self {
        Self { headers, uri, sent: body, limit, body: OnceLock::new() }
    }

    /// Returns the value of the first of these fields that the message has. If one may be in a body that can't be read,
    /// no later one takes its place.
    pub fn first_of(&self, fields: &[Field]) -> Result<String, Absent> {
        for field in fields {
            match self.first(field) {
                Some(value) => return Ok(value),
                None if field.is_in_body() && self.is_body_unreadable() => return Err(Absent::BodyUnreadable),
                None => {}
            }
        }
        Err(Absent::Missing)
    }

    /// Returns whether a field was looked for in the body, and the body could not be read.
    pub fn is_body_unreadable(&self) -> bool {
        matches!(self.body.get(), Some(Err(_)))
    }

    /// Returns whether a field was looked for in the body, and the body was past the limit.
    pub(super) fn is_body_too_large(&self) -> bool {
        matches!(self.body.get(), Some(Err(Unreadable::TooLarge)))
    }

    /// Returns the field's first value that isn't empty. The value may be as long as the body.
    pub fn first(&self, field: &Field) -> Option<String> {
        self.all(field).find(|value| !value.is_empty())
    }

    /// Returns all of the field's values, in the order in which the message has them.
    pub fn all<'b>(&'b self, field: &'b Field) -> Box<dyn Iterator<Item = String> + 'b> {
        let body = || self.body.get_or_init(|| Body::read(self.headers, self.sent, self.limit)).iter();
        match field {
            Field::Header(name) => {
                Box::new(self.headers.get_all(name).iter().map(|value| decode(value.as_bytes().trim_ascii(), UTF_8)))
            }
            Field::Query(name) => {
                Box::new(form::values(self.uri.and_then(Uri::query).unwrap_or_default().as_bytes(), UTF_8, name))
            }
            Field::Path(index) => {
                let mut segments = self.uri.map_or("", Uri::path).split('/').filter(|segment| !segment.is_empty());
                let segment = segments.nth(*index).map(|segment| Cow::from(percent_decode_str(segment)));
                Box::new(segment.into_iter().map(|segment| decode(&segment, UTF_8)))
            }
            Field::Json(pointer) => Box::new(body().flat_map(|body| pointer.values(body.text()))),
            Field::Form(name) => Box::new(body().flat_map(|body| form::values_in_body(body, name))),
            Field::Xml(path) => Box::new(body().filter_map(|body| path.values(body.text())).flatten()),
        }
    }
}
