//! Builds and encodes the messages of OTLP, OpenTelemetry's protocol for sending spans to a collector.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use prost::Message;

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

    /// Returns the body of a request that exports `spans`. `resource` holds the attributes that describe this process.
    pub fn encode(self, resource: &BTreeMap<String, String>, spans: Vec<Span>) -> Vec<u8> {
        let mut attributes = Attributes::default();
        for (key, value) in resource {
            attributes.text(key, value.as_str());
        }
        let resource = Some(Resource { attributes: attributes.0, ..Resource::default() });
        let version = env!("CARGO_PKG_VERSION").to_owned();
        let scope = Some(InstrumentationScope { name: "breakerd".to_owned(), version, ..Default::default() });
        let scope_spans = vec![ScopeSpans { scope, spans, ..ScopeSpans::default() }];
        let resource_spans = vec![ResourceSpans { resource, scope_spans, ..ResourceSpans::default() }];
        let request = ExportTraceServiceRequest { resource_spans };
        let Self::Json = self else { return request.encode_to_vec() };
        let json = serde_json::to_string(&request).expect("these messages hold only text, numbers and lists");
        drop(request);
        // A root span has no parent field, whereas the crate writes an empty one.
        json.replace(r#""parentSpanId":"","#, "").into_bytes()
    }

    /// Returns how many spans a collector rejected, if its successful `response` says so.
    pub fn rejected_spans(self, response: &[u8]) -> Option<u64> {
        let Self::Json = self else {
            return ExportTraceServiceResponse::decode(response).ok()?.partial_success?.rejected_spans.try_into().ok();
        };
        // OTLP's JSON may give this count as a string, which the crate's type doesn't accept.
        let response: serde_json::Value = serde_json::from_slice(response).ok()?;
        let count = response.pointer("/partialSuccess/rejectedSpans")?;
        count.as_u64().or_else(|| count.as_str()?.parse().ok())
    }
}

/// The attributes of a span, an event or the process. Adding a value of `None` adds nothing.
#[derive(Default)]
pub struct Attributes(pub Vec<KeyValue>);

impl Attributes {
    pub fn add(&mut self, key: &str, value: Option<Value>) {
        if value.is_some() {
            self.0.push(KeyValue { key: key.to_owned(), value: Some(AnyValue { value }), ..KeyValue::default() });
        }
    }

    pub fn text<'a>(&mut self, key: &str, text: impl Into<Option<&'a str>>) {
        self.add(key, text.into().map(|text| Value::StringValue(text.to_owned())));
    }

    pub fn number(&mut self, key: &str, number: Option<impl Into<i64>>) {
        self.add(key, number.map(|number| Value::IntValue(number.into())));
    }
}
