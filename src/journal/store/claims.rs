//! The exact memory of `repeats = "refuse"`: the claims of the writes that were answered lately.

use super::entry::{OriginalRequest, WriteState};
use crate::key::Claim;
use crate::policy::generations::Generations;

/// A claim's first byte chooses its bucket, and each bucket is sorted.
pub type Claims = Generations<Answered>;

#[derive(Clone, Copy)]
pub struct Answered {
    /// In bytes, since a `u128` would pad each entry by a third.
    claim: [u8; 16],
    /// The status has the low 16 bits.
    time_and_status: u64,
}

impl Answered {
    pub fn new(claim: Claim, time: u64, status: Option<u16>) -> Self {
        Self { claim: claim.0.to_be_bytes(), time_and_status: time << 16 | u64::from(status.unwrap_or(0)) }
    }

    pub fn claim(&self) -> Claim {
        Claim(u128::from_be_bytes(self.claim))
    }

    pub fn first(&self) -> OriginalRequest {
        let status = Some(self.time_and_status as u16).filter(|&status| status > 0);
        OriginalRequest { time: self.time_and_status >> 16, state: WriteState::Answered, status }
    }
}

impl Claims {
    pub fn insert(&mut self, answered: Answered, at: u64, keep: u64) {
        let bucket = self.add(answered.claim[0], at, keep);
        bucket.insert(bucket.partition_point(|other| other.claim() < answered.claim()), answered);
    }

    pub fn get(&self, claim: Claim) -> Option<OriginalRequest> {
        self.buckets(claim.0.to_be_bytes()[0])
            .find_map(|bucket| Some(bucket[bucket.binary_search_by_key(&claim, Answered::claim).ok()?].first()))
    }
}
