//! The compact encoding in which the folder and the memory keep records.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).unwrap_or_default()
}

/// Decodes a value that an earlier or a later release may have written.
///
/// Bytes after the known fields are ignored. Missing fields are read from zeros, which mean none, false, zero or empty.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).or_else(|_| postcard::from_bytes(&[bytes, &[0; 32]].concat())).ok()
}
