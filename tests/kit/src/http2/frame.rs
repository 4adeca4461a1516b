//! Encodes and decodes the frames of RFC 9113.

use std::io::{self, Read};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const LARGEST: usize = 16_384;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 1;
pub const ACK: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub use h2::Reason;

#[derive(Clone, Copy)]
pub enum Setting {
    MaxStreams = 3,
    Window = 4,
    MaxHead = 6,
}

pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn read(source: &mut impl Read) -> io::Result<Self> {
        let mut head = [0; 9];
        source.read_exact(&mut head)?;
        let length = (number(&head) >> 8) as usize;
        assert!(length <= LARGEST, "not a frame: {}", head.escape_ascii());
        let mut payload = vec![0; length];
        source.read_exact(&mut payload)?;
        Ok(Self { kind: head[3], flags: head[4], stream: number(&head[5..]), payload })
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

pub fn number(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(*bytes.first_chunk().unwrap())
}

pub fn encode(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

pub fn settings(values: &[(Setting, u32)]) -> Vec<u8> {
    let pairs = values.iter().map(|&(name, value)| [&[0, name as u8][..], &value.to_be_bytes()].concat());
    encode(SETTINGS, 0, 0, &pairs.collect::<Vec<_>>().concat())
}

pub fn credit(stream: u32, amount: usize) -> Vec<u8> {
    encode(WINDOW_UPDATE, 0, stream, &(amount as u32).to_be_bytes())
}

/// Encodes lines such as `"Name: value"` and `":status: 200"` as a header block. Each line is a literal, which needs no
/// table (RFC 7541, 6.2.2).
pub fn headers(stream: u32, lines: &[&str], ends: bool) -> Vec<u8> {
    let mut block = Vec::new();
    for line in lines {
        let (name, value) = line.split_once(": ").unwrap();
        block.push(0);
        push_string(&mut block, &name.to_ascii_lowercase());
        push_string(&mut block, value);
    }
    let count = block.len().div_ceil(LARGEST);
    let frames = block.chunks(LARGEST).enumerate().map(|(index, piece)| {
        let (kind, flags) = if index == 0 { (HEADERS, u8::from(ends)) } else { (CONTINUATION, 0) };
        encode(kind, flags | if index + 1 == count { END_HEADERS } else { 0 }, stream, piece)
    });
    frames.collect::<Vec<_>>().concat()
}

fn push_string(block: &mut Vec<u8>, text: &str) {
    block.push(text.len().min(127) as u8);
    if let Some(mut rest) = text.len().checked_sub(127) {
        while rest >= 128 {
            block.push(rest as u8 | 128);
            rest >>= 7;
        }
        block.push(rest as u8);
    }
    block.extend_from_slice(text.as_bytes());
}
