//! The parts of HTTP that callers' and gateways' messages have in common: bodies, headers and named fields.

pub mod fields;
pub mod headers;
pub mod http2;
pub mod payload;
pub mod sensitive;

use std::error::Error;

/// Returns an error and each error behind it. hyper's own messages leave the underlying cause out.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
