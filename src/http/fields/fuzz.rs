//! The entry point through which a fuzzer reaches every parser of fields.

use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Uri};

use super::{Field, Message};
use crate::http::sensitive;

/// Reads every kind of field from a message made of arbitrary bytes. No input may make this function panic.
///
/// The first four lines are a field's name, the target, `Content-Type` and `Content-Encoding`. The rest is the body.
#[doc(hidden)]
pub fn fuzz_fields(bytes: &[u8]) {
    let mut lines = bytes.splitn(5, |&byte| byte == b'\n');
    let [name, target, content_type, coding, body] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    let name = String::from_utf8_lossy(name);
    let uri = Uri::try_from(target).ok();
    let headers = [(CONTENT_TYPE, content_type), (CONTENT_ENCODING, coding)].into_iter();
    let headers: HeaderMap =
        headers.filter_map(|(name, value)| Some((name, HeaderValue::from_bytes(value).ok()?))).collect();

    let mut fields = vec![Field::Header(CONTENT_TYPE), Field::Path(name.len() % 4)];
    fields.extend([Field::Query(name.to_string()), Field::Form(name.to_string())]);
    fields.extend(name.parse().map(Field::Json));
    fields.extend(name.parse().map(Field::Xml));
    let message = Message::new(&headers, uri.as_ref(), body);
    for value in fields.iter().flat_map(|field| message.all(field)) {
        sensitive::find(&value);
    }
    sensitive::find(&String::from_utf8_lossy(body));
}
