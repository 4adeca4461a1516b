//! Finds the root part of a `multipart/related` body (RFC 2387), where MTOM and SOAP with attachments put the envelope.
//!
//! No crate is used: `multer` reads only asynchronous streams, and the mail parsers decode every attachment.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;

/// One part of a multipart body.
pub struct Part<'a> {
    /// These are the part's header lines. A header that was folded over several lines is joined into one.
    head: String,
    content: &'a [u8],
}

impl<'a> Part<'a> {
    /// Returns the part that the `start` parameter names, or else the first one. Any other kind of body has none.
    pub fn root(content_type: &str, body: &'a [u8]) -> Option<Self> {
        if !content_type.split(';').next()?.trim().eq_ignore_ascii_case("multipart/related") {
            return None;
        }
        let boundary = parameter(content_type, "boundary")?;
        let parts = || split(body, boundary).map(Self::parse);
        let start = parameter(content_type, "start").map(bare_id);
        let named = start.and_then(|start| parts().find(|part| bare_id(part.header("content-id")) == start));
        named.or_else(|| parts().next())
    }

    fn parse(part: &'a [u8]) -> Self {
        let lines = part.split_inclusive(|&byte| byte == b'\n');
        let (head, rest) = part.split_at(lines.take_while(|line| !line.trim_ascii().is_empty()).map(<[u8]>::len).sum());
        let content = rest.splitn(2, |&byte| byte == b'\n').nth(1).unwrap_or_default();
        // The line break before a delimiter belongs to the delimiter (RFC 2046, section 5.1.1).
        let content = content.strip_suffix(b"\r\n").or(content.strip_suffix(b"\n")).unwrap_or(content);
        Self { head: String::from_utf8_lossy(head).replace("\n ", " ").replace("\n\t", " "), content }
    }

    /// Returns the value of one of the part's headers, or an empty string if the part lacks that header.
    pub fn header(&self, wanted: &str) -> &str {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(':'));
        headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map_or("", |(_, value)| value.trim())
    }

    /// Returns the content with its `Content-Transfer-Encoding` undone, or `None` if that can't be done.
    pub fn decoded(&self) -> Option<Vec<u8>> {
        match self.header("content-transfer-encoding").to_ascii_lowercase().as_str() {
            "" | "binary" | "8bit" | "7bit" => Some(self.content.into()),
            "quoted-printable" => {
                // Once its soft line breaks are gone, this is percent-encoding with `=` in place of `%`.
                let unwrapped = String::from_utf8_lossy(self.content).replace("=\r\n", "").replace("=\n", "");
                Some(percent_decode_str(&unwrapped.replace('%', "%25").replace('=', "%")).collect())
            }
            "base64" => {
                let unwrapped: Vec<_> = self.content.iter().copied().filter(u8::is_ascii_graphic).collect();
                BASE64_STANDARD.decode(unwrapped).ok()
            }
            _ => None,
        }
    }
}

/// Returns the bytes between each two delimiter lines.
fn split<'a>(body: &'a [u8], boundary: &str) -> impl Iterator<Item = &'a [u8]> {
    let mut part_start = None;
    let mut line_end = 0;
    body.split_inclusive(|&byte| byte == b'\n').filter_map(move |line| {
        line_end += line.len();
        let after_boundary = line.strip_prefix(b"--")?.strip_prefix(boundary.as_bytes())?;
        if !matches!(after_boundary.trim_ascii(), b"" | b"--") {
            return None;
        }
        Some(&body[part_start.replace(line_end)?..line_end - line.len()])
    })
}

/// Removes the angle brackets from a content id, because some senders leave them out of `start` or of `Content-ID`.
fn bare_id(id: &str) -> &str {
    id.trim_matches(['<', '>'])
}

/// Returns a parameter of a `Content-Type` value, such as its `charset`.
///
/// This is more lenient than the `mime` crate, because real senders leave values such as `text/xml` unquoted.
pub fn parameter<'a>(content_type: &'a str, wanted: &str) -> Option<&'a str> {
    let mut parameters = content_type.split(';').filter_map(|parameter| parameter.split_once('='));
    let (_, value) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))?;
    Some(value.trim().trim_matches('"'))
}
