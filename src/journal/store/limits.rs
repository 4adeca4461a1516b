//! How long the journal remembers, and how it divides its three eighths of `max_memory`.

use std::time::Duration;

use super::claims::Claims;
use super::doubts::Doubts;
use crate::policy::sent_keys::SentKeys;

/// What is copied for a moment: a piece of a file, a page of the list, or what is on its way to or from Valkey. It has
/// the last two 64ths, and is as large as they are at the smallest `max_memory`.
pub const TRANSIENT: usize = 3 << 19;

/// In bytes, but for `keep`.
#[derive(Clone, Copy)]
pub struct Limits {
    /// `keep_keys`, in milliseconds.
    pub keep: u64,
    pub keys: usize,
    pub claims: usize,
    pub doubts: usize,
    /// What waits for Valkey.
    pub outbox: usize,
    /// What waits for the disk. As much again can be in the writer's hands.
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

/// How much a `max_memory` remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub keys: usize,
    /// Answered writes of routes that refuse repeats.
    pub claims: usize,
    /// Fewer fit if their references are long.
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
