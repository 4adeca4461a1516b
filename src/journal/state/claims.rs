//! The exact memory behind `repeats = "refuse"`: the claims of the writes that have ended lately.

use serde::{Deserialize, Serialize};

use crate::key::Claim;
use crate::policy::keep::Keep;
use crate::policy::recent::Recent;

/// A claim's first byte chooses its bucket, and each bucket is sorted.
pub type Claims = Recent<KeptClaim>;

/// The earlier write because of which a repeat is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OriginalRequest {
    /// The write began at this time, in Unix milliseconds.
    pub time: u64,
    pub state: WriteState,
    pub status: Option<u16>,
    /// The write holds this claim, by which an operator can release its key.
    pub claim: Option<Claim>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WriteState {
    InFlight,
    InDoubt,
    Answered,
}

/// A claim and its write, packed into 24 bytes.
#[derive(Clone, Copy)]
pub struct KeptClaim {
    /// A `u128` would be aligned to 16 bytes, which would make each entry a third larger.
    claim: [u8; 16],
    /// The status has the low 14 bits, the flags `RELEASED` and `IN_DOUBT` come next, and the time has the rest.
    packed: u64,
}

/// A closed generation can't lose an item, so a claim that is freed stays with this flag.
const RELEASED: u16 = 1 << 14;
const IN_DOUBT: u16 = 1 << 15;

impl KeptClaim {
    pub fn new(claim: Claim, time: u64, status: Option<u16>, is_in_doubt: bool) -> Self {
        let low_bits = status.unwrap_or(0) % RELEASED | if is_in_doubt { IN_DOUBT } else { 0 };
        Self { claim: claim.0.to_be_bytes(), packed: time << 16 | u64::from(low_bits) }
    }

    pub fn claim(&self) -> Claim {
        Claim(u128::from_be_bytes(self.claim))
    }

    pub fn is_released(&self) -> bool {
        self.packed as u16 & RELEASED != 0
    }

    pub fn original(&self) -> OriginalRequest {
        let state = if self.packed as u16 & IN_DOUBT == 0 { WriteState::Answered } else { WriteState::InDoubt };
        let status = Some(self.packed as u16 % RELEASED).filter(|&status| status > 0);
        OriginalRequest { time: self.packed >> 16, state, status, claim: Some(self.claim()) }
    }
}

impl Claims {
    pub fn insert(&mut self, kept: KeptClaim, at: u64, keep: Keep) {
        let bucket = self.add(kept.claim[0], at, keep);
        bucket.insert(bucket.partition_point(|other| other.claim() < kept.claim()), kept);
    }

    pub fn get(&self, claim: Claim) -> Option<OriginalRequest> {
        self.buckets(claim.0.to_be_bytes()[0]).find_map(|bucket| {
            let from = &bucket[bucket.partition_point(|kept| kept.claim() < claim)..];
            let mut same = from.iter().take_while(|kept| kept.claim() == claim);
            same.find(|kept| !kept.is_released()).map(KeptClaim::original)
        })
    }

    /// Frees the claim of the writes that began by `time`. A later write that has taken it again keeps it.
    pub fn release(&mut self, claim: Claim, time: u64) {
        for kept in self.bucket_mut(claim.0.to_be_bytes()[0]) {
            if kept.claim() == claim && kept.original().time <= time {
                kept.packed |= u64::from(RELEASED);
            }
        }
    }
}
