//! Prepares a body for the parsers: decompresses it, unwraps a multipart body, and finds its character set.

use std::borrow::Cow;
use std::io::Read;
use std::sync::OnceLock;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use hyper::HeaderMap;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::multipart::{Part, parameter};
use super::xml;

/// No field is read from a body that is larger than this, whether as sent or once decompressed.
pub const MAX_BYTES: usize = 1 << 20;

pub struct Body<'a> {
    /// These bytes have no byte-order mark. A body that came as UTF-16 has been converted to UTF-8.
    pub bytes: Cow<'a, [u8]>,
    pub charset: &'static Encoding,
    /// This caches the text of a body whose bytes are not UTF-8.
    converted: OnceLock<String>,
}

/// Why a body can't be read.
#[derive(Clone, Copy)]
pub enum Unreadable {
    TooLarge,
    /// It is encoded in a way that can't be undone.
    Encoding,
}

impl<'a> Body<'a> {
    /// Reads a body that has at most `limit` bytes, both as sent and once decompressed.
    pub fn read(headers: &HeaderMap, sent: &'a [u8], limit: usize) -> Result<Self, Unreadable> {
        if sent.len() > limit {
            return Err(Unreadable::TooLarge);
        }
        let bytes = decompress(headers, sent, limit)?;
        let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        match Part::root(content_type, &bytes) {
            Some(root) => {
                Ok(Self::new(root.decoded().ok_or(Unreadable::Encoding)?.into(), root.header("content-type")))
            }
            None => Ok(Self::new(bytes, content_type)),
        }
    }

    fn new(bytes: Cow<'a, [u8]>, content_type: &str) -> Self {
        // The first bytes outrank a declaration, which is often wrong: .NET declares UTF-16 for what it sends as UTF-8.
        let evident = Encoding::for_bom(&bytes).or(match *bytes {
            [0, 1..=255, ..] => Some((UTF_16BE, 0)),
            [1..=255, 0, ..] => Some((UTF_16LE, 0)),
            _ => None,
        });
        let (bytes, charset) = match evident {
            Some((charset, mark)) => (decode(&bytes[mark..], charset).into_bytes().into(), UTF_8),
            None => {
                let label = parameter(content_type, "charset").unwrap_or_default();
                let declared = Encoding::for_label(label.as_bytes()).or_else(|| xml::declared_charset(&bytes));
                (bytes, declared.map_or(UTF_8, Encoding::output_encoding))
            }
        };
        Self { bytes, charset, converted: OnceLock::new() }
    }

    pub fn text(&self) -> &str {
        match str::from_utf8(&self.bytes) {
            Ok(text) if self.charset == UTF_8 => text,
            _ => self.converted.get_or_init(|| decode(&self.bytes, self.charset)),
        }
    }
}

/// Converts bytes to text.
///
/// A byte that is invalid in UTF-8 is read as Latin-1, because a replacement character could make two keys equal.
pub fn decode(bytes: &[u8], charset: &'static Encoding) -> String {
    if charset != UTF_8 {
        return charset.decode_without_bom_handling(bytes).0.into_owned();
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text += chunk.valid();
        text.extend(chunk.invalid().iter().copied().map(char::from));
    }
    text
}

fn decompress<'a>(headers: &HeaderMap, sent: &'a [u8], limit: usize) -> Result<Cow<'a, [u8]>, Unreadable> {
    let codings = headers.get_all(CONTENT_ENCODING).iter().flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    let codings = codings.map(|coding| coding.trim_ascii().to_ascii_lowercase());
    // Some clients wrongly put their character set in Content-Encoding.
    let mut codings = codings.filter(|coding| !matches!(&**coding, b"" | b"identity" | b"utf-8"));
    match (codings.next().as_deref(), codings.next()) {
        (None, _) => Ok(sent.into()),
        (Some(b"gzip" | b"x-gzip"), None) => inflate(MultiGzDecoder::new(sent), limit),
        // Some senders leave out zlib's wrapper (RFC 9110, section 8.4.1.2).
        (Some(b"deflate"), None) => match inflate(ZlibDecoder::new(sent), limit) {
            Err(Unreadable::Encoding) => inflate(DeflateDecoder::new(sent), limit),
            result => result,
        },
        _ => Err(Unreadable::Encoding),
    }
}

fn inflate(decoder: impl Read, limit: usize) -> Result<Cow<'static, [u8]>, Unreadable> {
    let mut bytes = Vec::new();
    decoder.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(|_| Unreadable::Encoding)?;
    if bytes.len() <= limit { Ok(bytes.into()) } else { Err(Unreadable::TooLarge) }
}
