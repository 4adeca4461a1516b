//! A body as it was meant: decompressed, and in a known character set.

use std::borrow::Cow;
use std::io::Read;
use std::sync::OnceLock;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use hyper::HeaderMap;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::xml;

/// Both as sent and decompressed.
pub const MOST_BYTES: usize = 1 << 20;

pub struct Body<'a> {
    /// With no byte-order mark, and never UTF-16.
    pub bytes: Cow<'a, [u8]>,
    pub charset: &'static Encoding,
    converted: OnceLock<String>,
}

impl<'a> Body<'a> {
    pub fn read(headers: &HeaderMap, sent: &'a [u8]) -> Option<Self> {
        let bytes = decompress(headers, Some(sent).filter(|sent| sent.len() <= MOST_BYTES)?)?;
        // The first bytes beat a declaration, which is often wrong: .NET declares UTF-16 for what it sends as UTF-8.
        let evident = Encoding::for_bom(&bytes).or(match *bytes {
            [0, 1..=255, ..] => Some((UTF_16BE, 0)),
            [1..=255, 0, ..] => Some((UTF_16LE, 0)),
            _ => None,
        });
        let (bytes, charset) = match evident {
            Some((charset, mark)) => (decode(&bytes[mark..], charset).into_bytes().into(), UTF_8),
            None => {
                let declared = declared_charset(headers).or_else(|| xml::declared_charset(&bytes));
                (bytes, declared.map_or(UTF_8, Encoding::output_encoding))
            }
        };
        Some(Self { bytes, charset, converted: OnceLock::new() })
    }

    pub fn text(&self) -> &str {
        match str::from_utf8(&self.bytes) {
            Ok(text) if self.charset == UTF_8 => text,
            _ => self.converted.get_or_init(|| decode(&self.bytes, self.charset)),
        }
    }
}

/// A byte that doesn't fit UTF-8 is read as Latin-1. One replacement character for all would make two keys equal.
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

fn decompress<'a>(headers: &HeaderMap, sent: &'a [u8]) -> Option<Cow<'a, [u8]>> {
    let codings = headers.get_all(CONTENT_ENCODING).iter().flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    let codings = codings.map(|coding| coding.trim_ascii().to_ascii_lowercase());
    // Some clients put their character set here.
    let mut codings = codings.filter(|coding| !matches!(&**coding, b"" | b"identity" | b"utf-8"));
    match (codings.next().as_deref(), codings.next()) {
        (None, _) => Some(sent.into()),
        (Some(b"gzip" | b"x-gzip"), None) => within_limit(MultiGzDecoder::new(sent)),
        // RFC 9110 8.4.1.2: some leave out zlib's wrapper.
        (Some(b"deflate"), None) => {
            within_limit(ZlibDecoder::new(sent)).or_else(|| within_limit(DeflateDecoder::new(sent)))
        }
        _ => None,
    }
}

fn within_limit(decoder: impl Read) -> Option<Cow<'static, [u8]>> {
    let mut bytes = Vec::new();
    decoder.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes).ok()?;
    (bytes.len() <= MOST_BYTES).then(|| bytes.into())
}

fn declared_charset(headers: &HeaderMap) -> Option<&'static Encoding> {
    let parameters = headers.get(CONTENT_TYPE)?.to_str().ok()?.split(';');
    let mut parameters = parameters.filter_map(|parameter| parameter.split_once('='));
    let (_, label) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("charset"))?;
    Encoding::for_label(label.trim().trim_matches('"').as_bytes())
}
