//! A circuit's states, and the reasons for which it moves between them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::policy::Moment;

/// A circuit's state as users see it. The variants are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Closed,
    HalfOpen,
    Open,
}

impl State {
    pub const ALL: [Self; 3] = [Self::Closed, Self::HalfOpen, Self::Open];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A command that an operator can give a circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Control {
    ForceOpen,
    ForceClose,
    Reset,
}

impl Control {
    pub const ALL: [Self; 3] = [Self::ForceOpen, Self::ForceClose, Self::Reset];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// One change of state. `from` and `to` can be equal, as when a closed circuit is reset.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    pub from: State,
    pub to: State,
    pub at: Moment,
    pub reason: Reason,
}

/// Why a circuit changed state. `telemetry::events` words each reason for operators.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Started,
    /// A run of failures reached `consecutive_failures`.
    FailuresInARow {
        failures: u32,
        /// The share of calls that usually fail, given when it explains why `auto` needed more than five failures.
        usual_share: Option<f64>,
    },
    /// A run of failures reached `consecutive_failures`, and the last was a call that outlasted `slow_call`.
    SlowCalls {
        failures_in_a_row: u32,
        limit: Duration,
    },
    /// Five calls each waited at least this long, and no call succeeded meanwhile.
    Stall {
        waited: Duration,
    },
    FailureRate {
        failures: u64,
        calls: u64,
        window: Duration,
    },
    /// Calls failed or stalled on this and other replicas, with no success between them.
    FleetFailures {
        calls: u32,
        replicas: u32,
    },
    /// This replica started while the circuit was open on that many others.
    FleetIsOpen {
        replicas: u32,
    },
    /// Other replicas' probes succeeded.
    FleetRecovered,
    CooldownEnded,
    ProbeFailed,
    ProbesSucceeded(u32),
    /// A half-open circuit had no call for five minutes.
    NoCalls,
    UpstreamChanged,
    Control(Control, Option<Duration>),
    /// A hold that the configuration file plans has begun.
    PlannedHold,
    HoldEnded,
}
