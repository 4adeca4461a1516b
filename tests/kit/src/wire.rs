//! A strict reader of HTTP/1 messages. It panics on anything malformed, and tells a cut body from a whole one.

use std::fmt;
use std::io::{self, BufRead, ErrorKind, Read};

/// A request or a response as it arrived. Text is read as Latin-1, so that each byte is one character.
#[derive(Clone, Default)]
pub struct Message {
    pub line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    pub trailers: Vec<(String, String)>,
    /// This is true if the body reached the end that its framing promised.
    pub whole: bool,
}

impl Message {
    pub fn status(&self) -> u16 {
        self.target().parse().unwrap()
    }

    pub fn target(&self) -> &str {
        self.line.split(' ').nth(1).unwrap()
    }

    pub fn values(&self, name: &str) -> Vec<&str> {
        self.headers.iter().filter(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| &**value).collect()
    }

    /// Returns the value of a header. Panics if the header is repeated.
    #[track_caller]
    pub fn header(&self, name: &str) -> Option<&str> {
        let values = self.values(name);
        assert!(values.len() <= 1, "{name} is repeated in {self:?}");
        values.first().copied()
    }

    pub fn trailer(&self, name: &str) -> Option<&str> {
        self.trailers.iter().find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| &**value)
    }

    /// Returns the headers' names, in lower case and sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.headers.iter().map(|(name, _)| name.to_lowercase()).collect();
        names.sort();
        names
    }

    #[track_caller]
    pub fn text(&self) -> &str {
        assert!(self.whole, "cut off: {self:?}");
        str::from_utf8(&self.body).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(self.text()).unwrap_or_else(|cause| panic!("{cause}: {self:?}"))
    }

    /// Reads a message's head. Returns `None` if the connection ends before the head does.
    pub(super) fn read_head(source: &mut impl BufRead) -> Option<Self> {
        let line = unless_cut(read_line(source))?;
        assert!(line.starts_with("HTTP/1.") || line.contains(" HTTP/1."), "not the start of a message: {line:?}");
        Some(Self { line, headers: unless_cut(read_fields(source))?, ..Self::default() })
    }

    /// Reads on until the body ends, is cut off, or has at least `enough` bytes.
    pub(super) fn read_body(&mut self, source: &mut impl BufRead, enough: usize) {
        let length = self.header("content-length").map(|length| length.parse::<usize>().unwrap());
        let chunked = self.header("transfer-encoding").is_some_and(|codings| codings.ends_with("chunked"));
        assert!(!chunked || length.is_none(), "framed in two ways: {self:?}");
        let ended = match length {
            Some(length) => self.read_more(source, length.min(enough) - self.body.len()).map(|()| length <= enough),
            None if chunked => self.read_chunks(source, enough),
            None if self.line.starts_with("HTTP/") => {
                let wanted = enough - self.body.len();
                source.take(wanted as u64).read_to_end(&mut self.body).map(|read| read < wanted)
            }
            None => Ok(true),
        };
        self.whole = unless_cut(ended).unwrap_or(false);
    }

    fn read_chunks(&mut self, source: &mut impl BufRead, enough: usize) -> io::Result<bool> {
        while self.body.len() < enough {
            let size = usize::from_str_radix(&read_line(source)?, 16).expect("a chunk's size");
            if size == 0 {
                self.trailers = read_fields(source)?;
                return Ok(true);
            }
            self.read_more(source, size)?;
            assert_eq!(read_line(source)?, "", "a chunk is longer than its size");
        }
        Ok(false)
    }

    fn read_more(&mut self, source: &mut impl BufRead, length: usize) -> io::Result<()> {
        let read = source.take(length as u64).read_to_end(&mut self.body)?;
        if read == length { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { line, headers, body, trailers, whole } = self;
        let start = body[..body.len().min(600)].escape_ascii();
        write!(formatter, "{line} {headers:?} ({} bytes, whole: {whole}) {start} {trailers:?}", body.len())
    }
}

/// Returns one chunk of a chunked body. An empty chunk ends the body.
pub fn chunk(data: impl AsRef<[u8]>) -> Vec<u8> {
    [format!("{:x}\r\n", data.as_ref().len()).as_bytes(), data.as_ref(), b"\r\n"].concat()
}

pub(super) fn head(line: &str, headers: &[&str]) -> Vec<u8> {
    [&[line], headers, &["", ""]].concat().join("\r\n").into_bytes()
}

/// Returns `None` if a read failed because the peer hung up. Panics if the read timed out, because a test must never
/// mistake a silent peer for one that hung up.
pub(super) fn unless_cut<T>(result: io::Result<T>) -> Option<T> {
    let silent =
        result.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut));
    assert!(!silent, "the peer neither sent more nor hung up");
    result.ok()
}

fn read_line(source: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    source.read_until(b'\n', &mut line)?;
    if !line.ends_with(b"\n") {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(line.strip_suffix(b"\r\n").expect("CRLF at a line's end").iter().map(|&byte| char::from(byte)).collect())
}

fn read_fields(source: &mut impl BufRead) -> io::Result<Vec<(String, String)>> {
    let mut fields = Vec::new();
    loop {
        let line = read_line(source)?;
        if line.is_empty() {
            return Ok(fields);
        }
        let (name, value) = line.split_once(':').unwrap_or_else(|| panic!("not a header: {line:?}"));
        fields.push((name.to_owned(), value.trim_matches(' ').to_owned()));
    }
}
