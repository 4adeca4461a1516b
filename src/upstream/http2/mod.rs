//! HTTP/2 to a gateway. This uses the h2 crate directly, because only h2's own errors prove that a stream was not processed.

mod connection;
mod openings;
mod sending;
mod stream;

pub use connection::{Http2Connection, StreamLease};
pub use openings::{Openings, Vacancy};
pub use sending::{StreamingRequest, UploadProgress};
pub use stream::{Download, RequestStream, StreamError};
