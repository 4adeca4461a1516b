//! How long the journal remembers, and how much of `max_memory` each of its parts may take.

use super::claims::Claims;
use super::doubts::Doubts;
use crate::config::{Config, Repeats};
use crate::policy::keep::{Keep, KeepRange};
use crate::policy::recent::SLICES;
use crate::policy::sent_keys::SentKeys;

/// These bytes are set aside for passing copies: a piece of a file, a page of the list, or a batch for Valkey. They are
/// two 64ths of the smallest `max_memory`.
pub const TRANSIENT: usize = 3 << 19;

/// How long keys are kept, and how many bytes each part of the journal may take.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// This is the `keep_keys` at the top of the file, in milliseconds. It applies to records that have no keep time.
    pub keep: u64,
    pub key_times: KeepRange,
    /// This covers only the routes that refuse repeats.
    pub claim_times: KeepRange,
    pub keys: usize,
    pub claims: usize,
    /// Open doubts may take all of these bytes, and resolved ones have what those leave.
    pub doubts: usize,
    /// The operations that wait for Valkey may take this many bytes.
    pub outbox: usize,
    /// The records that wait for the disk may take this many bytes. The writer may be busy with as many again.
    pub unwritten: usize,
}

impl Limits {
    pub fn of(config: &Config) -> Self {
        let refusing = config.routes.iter().filter(|route| route.repeats == Repeats::Refuse);
        Self {
            key_times: KeepRange::of(config.routes.iter().map(|route| Keep::exactly(route.keep.promised))),
            claim_times: KeepRange::of(refusing.map(|route| route.keep)),
            ..Self::new(config.keep_keys.as_millis() as u64, config.max_memory)
        }
    }

    pub fn new(keep: u64, max_memory: usize) -> Self {
        let part = max_memory / 64;
        let (keys, claims, doubts) = (9 * part, 14 * part, 10 * part);
        Self { keep, keys, claims, doubts, outbox: 2 * part, unwritten: part / 2, ..Self::default() }
    }

    /// Returns the longest time for which any route keeps a key or a claim.
    pub fn longest_keep(&self) -> u64 {
        self.key_times.longest().max(self.claim_times.longest()).unwrap_or(self.keep)
    }

    pub fn refuses_repeats(&self) -> bool {
        self.claim_times.longest().is_some()
    }
}

/// How much the journal can hold under a given configuration.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    pub keys: usize,
    /// A claim is kept for each answered write of a route that refuses repeats.
    pub claims: usize,
    /// Fewer doubts fit if their references are long.
    pub doubts: usize,
    /// The full journal takes this many bytes.
    pub bytes: usize,
    /// Claims at this many a second fit for the longest keep time, which is given in milliseconds.
    pub claim_rate: Option<(f64, u64)>,
}

impl Capacity {
    pub fn of(config: &Config) -> Self {
        Self::within(&Limits::of(config))
    }

    pub fn within(limits: &Limits) -> Self {
        let claims = Claims::capacity(limits.claims);
        let claim_bytes = if limits.refuses_repeats() { limits.claims } else { 0 };
        let rate = |keep: u64| (claims as f64 * 1e3 / (keep + keep / SLICES) as f64, keep);
        Self {
            keys: SentKeys::capacity(limits.keys),
            claims,
            doubts: Doubts::capacity(limits.doubts),
            bytes: limits.keys + claim_bytes + limits.doubts + limits.outbox + 2 * limits.unwritten + TRANSIENT,
            claim_rate: limits.claim_times.longest().map(rate),
        }
    }
}
