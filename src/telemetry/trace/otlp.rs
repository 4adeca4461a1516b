//! The fields of OTLP's trace messages that breakerd uses, in both encodings. Tags are opentelemetry-proto's.

use prost::{Message, Oneof};
use serde::{Serialize, Serializer};

#[derive(Clone, Copy)]
pub enum Encoding {
    Protobuf,
    Json,
}

impl Encoding {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Protobuf => "application/x-protobuf",
            Self::Json => "application/json",
        }
    }

    pub fn encode(self, export: &Export) -> Vec<u8> {
        match self {
            Self::Protobuf => export.encode_to_vec(),
            Self::Json => serde_json::to_vec(export).expect("these messages hold only text, numbers and lists"),
        }
    }

    pub fn rejected_spans(self, answer: &[u8]) -> Option<u64> {
        match self {
            Self::Protobuf => ExportAnswer::decode(answer).ok()?.partial_success?.rejected_spans.try_into().ok(),
            Self::Json => {
                let answer: serde_json::Value = serde_json::from_slice(answer).ok()?;
                let count = answer.pointer("/partialSuccess/rejectedSpans")?;
                count.as_u64().or_else(|| count.as_str()?.parse().ok())
            }
        }
    }
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Export {
    #[prost(message, repeated, tag = "1")]
    resource_spans: Vec<ResourceSpans>,
}

impl Export {
    pub fn new(attributes: Vec<KeyValue>, spans: impl Iterator<Item = Span>) -> Self {
        let scope = Scope { name: "breakerd".to_owned(), version: env!("CARGO_PKG_VERSION").to_owned() };
        let scope_spans = vec![ScopeSpans { scope, spans: spans.collect() }];
        Self { resource_spans: vec![ResourceSpans { resource: Resource { attributes }, scope_spans }] }
    }
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct ResourceSpans {
    #[prost(message, required, tag = "1")]
    resource: Resource,
    #[prost(message, repeated, tag = "2")]
    scope_spans: Vec<ScopeSpans>,
}

#[derive(Message, Serialize)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<KeyValue>,
}

#[derive(Message, Serialize)]
struct ScopeSpans {
    #[prost(message, required, tag = "1")]
    scope: Scope,
    #[prost(message, repeated, tag = "2")]
    spans: Vec<Span>,
}

#[derive(Message, Serialize)]
struct Scope {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Span {
    #[prost(bytes = "vec", tag = "1")]
    #[serde(serialize_with = "hex")]
    pub trace_id: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    #[serde(serialize_with = "hex")]
    pub span_id: Vec<u8>,
    #[prost(bytes = "vec", tag = "4")]
    #[serde(serialize_with = "hex", skip_serializing_if = "Vec::is_empty")]
    pub parent_span_id: Vec<u8>,
    #[prost(string, tag = "5")]
    pub name: String,
    #[prost(int32, tag = "6")]
    pub kind: i32,
    #[prost(fixed64, tag = "7")]
    #[serde(serialize_with = "text")]
    pub start_time_unix_nano: u64,
    #[prost(fixed64, tag = "8")]
    #[serde(serialize_with = "text")]
    pub end_time_unix_nano: u64,
    #[prost(message, repeated, tag = "9")]
    pub attributes: Vec<KeyValue>,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<Event>,
    #[prost(message, required, tag = "15")]
    pub status: Status,
}

impl Span {
    pub const SERVER: i32 = 2;
    pub const CLIENT: i32 = 3;
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    #[prost(fixed64, tag = "1")]
    #[serde(serialize_with = "text")]
    pub time_unix_nano: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "3")]
    pub attributes: Vec<KeyValue>,
}

#[derive(Message, Serialize)]
pub struct Status {
    #[prost(int32, tag = "3")]
    code: i32,
}

impl Status {
    pub const UNSET: Self = Self { code: 0 };
    pub const ERROR: Self = Self { code: 2 };
}

#[derive(Clone, Message, Serialize)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: AnyValue,
}

impl KeyValue {
    pub fn new(key: impl Into<String>, value: impl Into<Value>) -> Self {
        Self { key: key.into(), value: AnyValue { value: Some(value.into()) } }
    }
}

#[derive(Clone, Message, Serialize)]
#[serde(transparent)]
struct AnyValue {
    #[prost(oneof = "Value", tags = "1, 2, 3, 4")]
    value: Option<Value>,
}

#[derive(Clone, Oneof, Serialize)]
pub enum Value {
    #[prost(string, tag = "1")]
    #[serde(rename = "stringValue")]
    Text(String),
    #[prost(bool, tag = "2")]
    #[serde(rename = "boolValue")]
    Bool(bool),
    #[prost(int64, tag = "3")]
    #[serde(rename = "intValue", serialize_with = "text")]
    Int(i64),
    #[prost(double, tag = "4")]
    #[serde(rename = "doubleValue")]
    Double(f64),
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<u16> for Value {
    fn from(number: u16) -> Self {
        Self::Int(number.into())
    }
}

#[derive(Message)]
struct ExportAnswer {
    #[prost(message, optional, tag = "1")]
    partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
struct PartialSuccess {
    #[prost(int64, tag = "1")]
    rejected_spans: i64,
}

/// OTLP's JSON has ids in hex, where protobuf's would have base64.
fn hex<S: Serializer>(id: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    let number = id.iter().fold(0, |number, &byte| number << 8 | u128::from(byte));
    serializer.collect_str(&format_args!("{number:0digits$x}", digits = 2 * id.len()))
}

/// JSON's numbers don't hold 64 bits.
fn text<S: Serializer>(number: &impl std::fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(number)
}
