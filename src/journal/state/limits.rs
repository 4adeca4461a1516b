//! How long the journal remembers, and how it divides its three eighths of `max_memory`.

use std::time::Duration;

use super::claims::Claims;
use super::doubts::Doubts;
use crate::policy::sent_keys::SentKeys;

/// These bytes are set aside for passing copies: a piece of a file, a page of the list, or a batch for Valkey. They are
/// two 64ths of the smallest `max_memory`.
pub const TRANSIENT: usize = 3 << 19;

/// How long keys are kept, and how many bytes each part of the journal may take.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// This is `keep_keys` in milliseconds.
    pub keep: u64,
    pub keys: usize,
    pub claims: usize,
    pub doubts: usize,
    /// The operations that wait for Valkey may take this many bytes.
    pub outbox: usize,
    /// The records that wait for the disk may take this many bytes. The writer may be busy with as many again.
    pub unwritten: usize,
}

impl Limits {
    pub fn new(keep_keys: Duration, max_memory: usize) -> Self {
        let part = max_memory / 64;
        Self {
            keep: keep_keys.as_millis() as u64,
            keys: 9 * part,
            claims: 5 * part,
            doubts: 5 * part,
            outbox: 2 * part,
            unwritten: part / 2,
        }
    }
}

/// How many items of each kind the journal can hold in a given `max_memory`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub keys: usize,
    /// A claim is kept for each answered write of a route that refuses repeats.
    pub claims: usize,
    /// Fewer doubts fit if their references are long.
    pub doubts: usize,
}

impl Capacity {
    pub fn of(max_memory: usize) -> Self {
        let limits = Limits::new(Duration::ZERO, max_memory);
        Self {
            keys: SentKeys::capacity(limits.keys),
            claims: Claims::capacity(limits.claims),
            doubts: Doubts::capacity(limits.doubts),
        }
    }
}
