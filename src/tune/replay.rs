//! Plays a route's logged calls through simulated sidecars.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::calls::{Call, Calls, Kind};
use crate::policy::Moment;
use crate::policy::breaker::{self, Mode, Settings, Tenant};
use crate::policy::health::CallOutcome;
use crate::policy::replay::{Cost, Fate};
use crate::policy::simulation::{Arrival, Link, Setup, simulate};

/// For a log in which no call timed out.
const USUAL_TIMEOUT: Duration = Duration::from_secs(60);
/// The calls in the log have passed the real limit.
const MAX_IN_FLIGHT: u32 = 1_000_000;
/// How far to look for a call that shows how the gateway was doing.
const CALLS_AHEAD: usize = 256;

#[derive(Clone, Copy)]
pub struct Replicas {
    pub count: usize,
    pub is_fleet: bool,
}

/// The cost on all replicas together, but with the openings of the one that opened most.
pub fn replay(calls: &Calls, part: Range<usize>, replicas: Replicas, settings: &Settings, seed: u64) -> Cost {
    let setup = Setup {
        settings: Settings { mode: Mode::Enforce, ..settings.clone() },
        max_in_flight: MAX_IN_FLIGHT,
        timeout: calls.timeout.unwrap_or(USUAL_TIMEOUT),
        replicas: replicas.count,
        link: replicas.is_fleet.then(Link::default),
        last_starts_late: false,
        seed,
    };
    let (calls, no_name) = (&calls.all()[part], Arc::<str>::from(""));
    let arrivals = calls.iter().filter(|call| call.kind != Kind::Unsent).map(|call| Arrival {
        fate: Fate {
            at: call.since(&calls[0]),
            takes: call.takes(),
            outcome: call.outcome,
            guessed: call.is_guessed(),
        },
        replica: call.replica.into(),
        call: match call.kind {
            // No key or tenant is to blame for that.
            Kind::NotConnected => breaker::CallIdentity::default(),
            _ => breaker::CallIdentity {
                key: call.key.map(|key| key.get().into()),
                tenant: call.tenant.map(|id| Tenant { id: id.get().into(), name: no_name.clone() }),
                timeout: None,
            },
        },
    });
    let outcomes = simulate(&setup, arrivals, |arrival, sent| sent_late(calls, arrival.fate, sent));
    Cost { openings: outcomes.replicas.iter().map(|cost| cost.openings).max().unwrap_or(0), ..outcomes.total() }
}

/// A call that waits meets the gateway as the next call in the log found it.
fn sent_late(calls: &[Call], own: Fate, sent: Moment) -> Fate {
    let later = &calls[calls.partition_point(|call| call.since(&calls[0]) < sent)..];
    let Some(next) = later.iter().take(CALLS_AHEAD).find(|call| call.is_evidence()) else { return own };
    let has_hung = own.outcome == CallOutcome::Failure && own.at + own.takes > sent;
    match next.outcome {
        CallOutcome::Success if has_hung => {
            Fate { takes: next.takes(), outcome: CallOutcome::Success, guessed: true, ..own }
        }
        CallOutcome::Success => Fate { takes: own.takes.min(next.takes()), ..own },
        _ => own,
    }
}
