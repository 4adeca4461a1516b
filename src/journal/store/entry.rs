//! What the journal records. These types are the stored format, on disk and in Valkey: `docs/formats.md` says what may
//! change without a new version. Times are Unix milliseconds.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::key::{Claim, Id, KeyHash, TraceId};
use crate::policy::generations::Loss;
pub use crate::policy::outcome::Cause;

/// A write, as it is entered before its first byte.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Write {
    pub id: Id,
    pub route: Arc<str>,
    /// Of the upstream's URL.
    pub upstream: KeyHash,
    pub replica: Arc<str>,
    pub method: Cow<'static, str>,
    /// The first is the one that stands for the payment.
    pub keys: Vec<KeyHash>,
    pub claim: Option<Claim>,
    pub reference: Option<Arc<str>>,
    pub tenant: Option<Arc<str>>,
    pub trace_id: Option<TraceId>,
}

impl Write {
    /// Whether a final answer to this write says what became of the other. A claim marks a gateway that honours no
    /// key, where each write is a payment of its own.
    pub fn repeats(&self, earlier: &Self) -> bool {
        earlier.id < self.id && self.claim.or(earlier.claim).is_none() && self.is_same_payment(earlier)
    }

    /// One that was sent before its route refused repeats has no claim to compare.
    pub fn is_duplicate_of(&self, other: &Self) -> bool {
        other.claim.map_or_else(|| self.is_same_payment(other), |claim| self.claim == Some(claim))
    }

    fn is_same_payment(&self, other: &Self) -> bool {
        (self.keys.first(), self.upstream, &self.route, &self.tenant)
            == (other.keys.first(), other.upstream, &other.route, &other.tenant)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    NotSent,
    /// Its caller has the answer. A final one says what became of the payment.
    Answered {
        status: u16,
        is_final: bool,
    },
    InDoubt(Grounds),
}

impl Ending {
    /// The gateway has not looked at the payment, so it may be sent again.
    pub fn frees_claim(&self) -> bool {
        matches!(self, Self::NotSent | Self::Answered { status: 401 | 403 | 429, .. })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grounds {
    pub cause: Cause,
    pub status: Option<u16>,
    pub upstream_request_id: Option<Arc<str>>,
}

impl From<Cause> for Grounds {
    fn from(cause: Cause) -> Self {
        Self { cause, status: None, upstream_request_id: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    pub write: Arc<Write>,
    pub grounds: Grounds,
}

/// The write that holds a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OriginalRequest {
    pub time: u64,
    pub state: WriteState,
    pub status: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WriteState {
    InFlight,
    InDoubt,
    Answered,
}

/// An operator's latest word on a route.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    /// The order with the greater id stands.
    pub id: Id,
    pub route: Arc<str>,
    pub upstream: KeyHash,
    /// Whether the circuit is held open or closed. `None` is a reset.
    pub open: Option<bool>,
    pub until: Option<u64>,
    pub reason: Option<Arc<str>>,
    pub is_local: bool,
}

/// A replica, as the fleet knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Of its journal.
    pub id: Id,
    pub name: Arc<str>,
    pub left: Option<u64>,
}

/// Who had keys in Valkey when this replica last looked, and so whose it would lack after losing its data.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    pub fleet: String,
    pub epoch: String,
    pub members: Vec<Member>,
}

/// One record of a file. A new kind goes at the end, and needs a new version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Began(Arc<Write>),
    Ended {
        id: Id,
        at: u64,
        ending: Ending,
    },
    /// From a snapshot, or from another replica.
    Doubted(Doubt),
    Resolved {
        id: Id,
        at: u64,
        was_made: bool,
    },
    Overridden(Override),
    /// Until then, a key that is missing may have been sent.
    Gap {
        until: u64,
    },
    /// Forgets the members, and those that follow take their place.
    Roster {
        fleet: String,
        epoch: String,
    },
    Member(Member),
    /// From a snapshot, or of a read: the first five bytes of each hash.
    Keys {
        at: u64,
        prints: Vec<[u8; 5]>,
    },
    /// From a snapshot.
    Claimed {
        at: u64,
        claim: Claim,
        time: u64,
        status: Option<u16>,
    },
    /// From a snapshot: a repeat of this write, which is in flight, has had a final answer.
    Settled {
        id: Id,
    },
    /// From a snapshot, or as a gap is accepted: what didn't fit in memory.
    Forgot {
        keys: Loss,
        claims: Loss,
    },
}

impl Event {
    pub fn keys(at: u64, hashes: impl Iterator<Item = u64>) -> Self {
        Self::Keys { at, prints: hashes.map(u64::to_be_bytes).map(|[a, b, c, d, e, ..]| [a, b, c, d, e]).collect() }
    }
}
