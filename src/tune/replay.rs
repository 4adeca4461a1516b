//! Plays a route's logged calls through simulated sidecars.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::calls::{Handling, LoggedCall, RouteCalls};
use crate::policy::Moment;
use crate::policy::breaker::{Mode, Settings, Tenant};
use crate::policy::health::CallOutcome;
use crate::policy::replay::{Cost, Fate};
use crate::policy::simulation::{Arrival, Network, Setup, simulate};

/// The `timeout` that is assumed when no call in the log timed out.
const USUAL_TIMEOUT: Duration = Duration::from_secs(60);
/// A limit that is never reached, since the logged calls have already passed the real `max_in_flight`.
const MAX_IN_FLIGHT: u32 = 1_000_000;
/// How many calls to search for one that shows how the gateway was doing at a given time.
const CALLS_AHEAD: usize = 256;

/// How many replicas wrote the logs, and whether to replay them as a fleet that gossips.
#[derive(Clone, Copy)]
pub struct Replicas {
    pub count: usize,
    pub is_fleet: bool,
}

/// Replays the calls whose indices are in `part` under `settings`. Returns the cost summed over all replicas, except
/// that `openings` is that of the replica that opened most often.
pub fn replay(calls: &RouteCalls, part: Range<usize>, replicas: Replicas, settings: &Settings, seed: u64) -> Cost {
    let setup = Setup {
        settings: Settings { mode: Mode::Enforce, ..settings.clone() },
        max_in_flight: MAX_IN_FLIGHT,
        timeout: calls.timeout.unwrap_or(USUAL_TIMEOUT),
        replicas: replicas.count,
        network: replicas.is_fleet.then(Network::default),
        last_starts_late: false,
        seed,
    };
    let calls = &calls.all[part];
    let no_name = Arc::<str>::from("");
    let arrivals = calls.iter().filter(|call| call.handling != Handling::Unsent).map(|call| {
        let at = call.since(&calls[0]);
        let fate = Fate { at, takes: call.takes(), outcome: call.outcome, guessed: call.is_guessed() };
        let mut arrival = Arrival::new(fate, call.replica.into());
        // A failure to connect is never blamed on a key or a tenant, so such a call gets neither.
        if call.handling != Handling::NotConnected {
            arrival.call.key = call.key.map(|key| key.get().into());
            arrival.call.tenant = call.tenant.map(|id| Tenant { id: id.get().into(), name: no_name.clone() });
        }
        arrival
    });
    let simulated = simulate(&setup, arrivals, |arrival, sent| sent_late(calls, arrival.fate, sent));
    Cost { openings: simulated.replicas.iter().map(|cost| cost.openings).max().unwrap_or(0), ..simulated.total() }
}

/// Guesses how a call would have ended had it waited until `sent`, from how the next logged call after that ended.
fn sent_late(calls: &[LoggedCall], own: Fate, sent: Moment) -> Fate {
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
