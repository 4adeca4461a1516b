//! The bytes of a journal's files: a line that names the version, and then records with checksums.

use std::io::{self, Read};

use crate::journal::encoding::decode;
use crate::journal::record::Event;

pub const VERSION: u32 = 2;
const SIGNATURE: &str = "breakerd journal ";
/// Each record starts with this mark, so that the reader can find the next one after damage.
const MARK: [u8; 2] = [0xb7, 0xd1];
/// A record's frame has this many bytes: the mark, the payload's length, and the payload's CRC-32.
const FRAME: usize = 8;
const LONGEST_RECORD: usize = FRAME + u16::MAX as usize;

pub fn first_line() -> String {
    format!("{SIGNATURE}{VERSION}\n")
}

/// Returns the version that a file names, and the bytes after that line.
pub fn split_first_line(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let rest = bytes.strip_prefix(SIGNATURE.as_bytes())?;
    let end = memchr::memchr(b'\n', rest)?;
    Some((str::from_utf8(&rest[..end]).ok()?.parse().ok()?, &rest[end + 1..]))
}

pub fn append_record(event: &Event, into: &mut Vec<u8>) {
    // Every text in an event has a limit far below a record's, and writing to memory can't fail.
    append_frame(into, |into| drop(postcard::to_io(event, into)));
}

pub fn append_frame(into: &mut Vec<u8>, append_payload: impl FnOnce(&mut Vec<u8>)) {
    let start = into.len();
    into.extend_from_slice(&[MARK[0], MARK[1], 0, 0, 0, 0, 0, 0]);
    append_payload(into);
    let (frame, payload) = into[start..].split_at_mut(FRAME);
    frame[2..4].copy_from_slice(&(payload.len() as u16).to_le_bytes());
    frame[4..].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
}

/// What a file has besides whole records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// The file ends with only the first part of a record, which starts at this offset.
    CutRecord(u64),
    /// The file ends with bytes that are no record.
    BadEnd,
    /// A whole record follows the damage.
    Within,
}

/// Applies every record that is whole, and returns what else the file has.
pub fn read_records(mut file: impl Read, mut apply: impl FnMut(Event)) -> io::Result<Option<Damage>> {
    let mut buffer = Vec::new();
    let mut refill =
        |buffer: &mut Vec<u8>| file.by_ref().take(2 * LONGEST_RECORD as u64).read_to_end(buffer).map(|read| read > 0);
    let mut has_more = refill(&mut buffer)?;
    let mut start = split_first_line(&buffer).map_or(0, |(_, rest)| buffer.len() - rest.len());
    let (mut damage, mut drained) = ((start == 0 && !buffer.is_empty()).then_some(Damage::BadEnd), 0);
    loop {
        if has_more && buffer.len() - start < LONGEST_RECORD {
            drained += start as u64;
            buffer.drain(..std::mem::take(&mut start));
            has_more = refill(&mut buffer)?;
        }
        let rest = &buffer[start..];
        if rest.is_empty() {
            return Ok(damage);
        }
        match read_record(rest) {
            Some((event, length)) => {
                damage = damage.and(Some(Damage::Within));
                apply(event);
                start += length;
            }
            None => {
                let found = if is_cut(rest) { Damage::CutRecord(drained + start as u64) } else { Damage::BadEnd };
                damage.get_or_insert(found);
                start += 1 + memchr::memchr(MARK[0], &rest[1..]).unwrap_or(rest.len() - 1);
            }
        }
    }
}

fn is_cut(bytes: &[u8]) -> bool {
    let length = bytes.get(2..4).map_or(0, |length| u16::from_le_bytes([length[0], length[1]]));
    bytes.iter().zip(MARK).all(|(&byte, mark)| byte == mark) && bytes.len() < FRAME + usize::from(length)
}

/// Returns the event at the start of these bytes, with the length of its record.
fn read_record(bytes: &[u8]) -> Option<(Event, usize)> {
    let (&[first, second, low, high, ref checksum @ ..], rest) = bytes.split_first_chunk::<FRAME>()?;
    let payload = rest.get(..u16::from_le_bytes([low, high]).into()).filter(|_| [first, second] == MARK)?;
    // An empty payload has a checksum of zero, so zeros after a mark would pass for one.
    if payload.is_empty() || crc32fast::hash(payload) != u32::from_le_bytes(*checksum) {
        return None;
    }
    Some((decode(payload)?, FRAME + payload.len()))
}
