//! The parts of HTTP that callers' and gateways' messages have in common: bodies, headers and named fields.

pub mod fields;
pub mod headers;
pub mod http2;
pub mod payload;
pub mod sensitive;
