//! The payment gateway that both chaos tests use, its ledger, and the audit of that ledger.
//!
//! A test goes through these steps:
//!
//! 1. It starts a [`PaymentGateway`], and gives breakerd the settings from [`PaymentGateway::config`].
//! 2. Its callers draw each [`Order`] afresh or take it from a [`Queue`] of repeats. They enter each call in the
//!    [`Ledger`], and pass each response to [`check_response`].
//! 3. The gateway enters every request that reaches it, and whether it booked a payment.
//! 4. After each round of calls, [`Ledger::collect_doubts`] reads breakerd's list of doubts and empties it.
//! 5. [`Ledger::audit`] compares what was booked with what the callers and the list were told.

mod audit;
mod checks;
mod gateway;
mod http1;
mod http2;
mod ledger;
mod order;
mod processor;
mod queue;
mod routes;

use std::sync::LazyLock;

use fastrand::Rng;

pub use audit::{Breach, Promise, Report, needed_cases, previous_release};
pub use checks::check_response;
pub use gateway::{Faults, GatewayKind, PaymentGateway};
pub use ledger::{Call, Ending, Ledger};
pub use order::{Order, Protocol};
pub use queue::{Delivery, Queue};
pub use routes::{ROUTES, Route};

use crate::noise;

/// A test empties the list of doubts after about this many calls, so that the list never overflows.
pub const CALLS_A_ROUND: usize = 50_000;
/// A run that lacks some fault or kind of case goes on in rounds of this many calls.
pub const CALLS_AN_EXTRA_ROUND: usize = 2000;
/// A run fails if it still lacks something after this many calls more than it was asked for.
pub const MOST_EXTRA_CALLS: usize = 100_000;

const LARGEST_BODY: usize = 128 << 10;
/// breakerd holds back fewer bytes of a response than this, so a cut after this point reaches the caller.
const PAST_THE_HOLD: usize = 72 << 10;

/// Returns the least number of calls and the seed of a run, from `CHAOS_CALLS` and `CHAOS_SEED`.
pub fn calls_and_seed(default_calls: usize) -> (usize, u64) {
    (crate::number_from("CHAOS_CALLS", default_calls as u64) as usize, crate::number_from("CHAOS_SEED", 1))
}

/// Returns the bytes of a call's request or response body, so that either end can check them without keeping a copy.
pub fn body(call: usize, length: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| noise(2 * LARGEST_BODY));
    &NOISE[call % LARGEST_BODY..][..length]
}

/// Draws one of the items, each of which has a share of a thousand. Returns `None` for the rest of the thousand.
fn draw<T: Copy>(shares: impl IntoIterator<Item = (T, u32)>, dice: &mut Rng) -> Option<T> {
    let mut drawn = dice.u32(..1000);
    for (item, share) in shares {
        if drawn < share {
            return Some(item);
        }
        drawn -= share;
    }
    None
}
