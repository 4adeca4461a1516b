//! Finds a field's values in a request or an answer.

use std::borrow::Cow;
use std::sync::OnceLock;

use encoding_rs::UTF_8;
use hyper::{HeaderMap, Uri};
use percent_encoding::percent_decode_str;

use super::body::{Body, decode};
use super::{Field, form};

pub struct Message<'a> {
    headers: &'a HeaderMap,
    uri: Option<&'a Uri>,
    sent: &'a [u8],
    body: OnceLock<Option<Body<'a>>>,
}

/// Why a message has no value for a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absent {
    Missing,
    /// The field is in a body that is too large to read, or whose `Content-Encoding` breakerd can't undo.
    BodyUnreadable,
}

impl<'a> Message<'a> {
    /// Returns the value of the first of these fields that the message has.
    pub fn first_of(&self, fields: &[Field]) -> Result<String, Absent> {
        fields.iter().find_map(|field| self.first(field)).ok_or(match self.body.get() {
            Some(None) => Absent::BodyUnreadable,
            _ => Absent::Missing,
        })
    }

    /// `uri` is the caller's own, before any rewrite. An answer has none.
    pub fn new(headers: &'a HeaderMap, uri: Option<&'a Uri>, body: &'a [u8]) -> Self {
        Self { headers, uri, sent: body, body: OnceLock::new() }
    }

    /// The first match that isn't empty. It may be as long as the body.
    pub fn first(&self, field: &Field) -> Option<String> {
        self.all(field).find(|value| !value.is_empty())
    }

    /// Every match, in the message's order.
    pub fn all<'b>(&'b self, field: &'b Field) -> Box<dyn Iterator<Item = String> + 'b> {
        let body = || self.body.get_or_init(|| Body::read(self.headers, self.sent)).iter();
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
