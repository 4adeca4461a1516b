//! A field names one part of a request or a response, such as a header or a value in a JSON body.

mod body;
mod field;
mod form;
mod fuzz;
mod json;
mod message;
mod multipart;
mod reading;
#[cfg(test)]
mod tests;
mod xml;

pub use field::Field;
pub use fuzz::fuzz_fields;
pub use message::{Absent, Message};
pub use reading::read;
