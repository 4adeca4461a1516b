//! Fields: one way to name a part of a request or an answer.

mod body;
mod form;
mod json;
mod message;
#[cfg(test)]
mod tests;
mod xml;

use std::fmt;

use hyper::header::HeaderName;
pub use json::Pointer;
pub use message::Message;
pub use xml::XmlPath;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Field {
    Header(HeaderName),
    Query(String),
    /// An index among the path's segments that aren't empty.
    Path(usize),
    Json(Pointer),
    Form(String),
    Xml(XmlPath),
}

impl Field {
    pub fn is_in_body(&self) -> bool {
        matches!(self, Self::Json(_) | Self::Form(_) | Self::Xml(_))
    }

    /// Its key and its value in the file. Only the route knows a segment's name, so this gives the index.
    pub fn parts(&self) -> (&'static str, String) {
        match self {
            Self::Header(name) => ("header", name.to_string()),
            Self::Query(name) => ("query", name.clone()),
            Self::Path(index) => ("path", index.to_string()),
            Self::Json(pointer) => ("json", pointer.to_string()),
            Self::Form(name) => ("form", name.clone()),
            Self::Xml(path) => ("xml", path.to_string()),
        }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = self.parts();
        write!(formatter, "{{ {kind} = {} }}", toml::Value::from(name))
    }
}

/// The steps in a JSON pointer or an XML path.
const MOST_STEPS: usize = 32;
