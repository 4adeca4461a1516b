//! The report that a replica publishes about one route. It travels as JSON, and replicas of different releases read
//! each other's reports, so the fields' names and meanings must not change.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::policy::Moment;

/// A time in milliseconds: on this replica's clock, or in a published report relative to the moment of publishing. It
/// is signed, since a replica hears of events from before its own start.
pub type Millis = i64;

pub fn millis(time: Duration) -> Millis {
    time.as_millis().try_into().unwrap_or(Millis::MAX)
}

/// Converts a time on this replica's clock to a [`Moment`]. A time before the replica's start becomes zero.
pub fn moment(millis: Millis) -> Moment {
    Duration::from_millis(millis.try_into().unwrap_or(0))
}

/// What one replica has seen on one route. A call's time in it is when the call was sent, not when it ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The calls that have failed since the replica's latest success.
    pub(super) failures: Option<Streak>,
    /// The calls that are overdue and not overtaken. Here `latest` is the time since which no response has come.
    pub(super) unanswered: Option<Streak>,
    /// The time of the replica's latest successful call.
    pub(super) success: Option<Millis>,
    /// When a response last ended a silence on the replica.
    pub(super) answered_again: Option<Millis>,
    /// The time of the probe that closed the replica's circuit.
    pub(super) recovered: Option<Millis>,
    /// The state of the replica's circuit, unless it is closed.
    pub(super) outage: Option<OpenCircuit>,
    /// The replica's rate of calls, or 0 if it is idle.
    pub(super) calls_a_second: f32,
}

/// A series of failed or overdue calls, with the times of the first and the latest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Streak {
    pub calls: u16,
    pub first: Millis,
    pub latest: Millis,
    /// The hash of the key or tenant that all these calls share, or 0 if they share none.
    pub cause: u64,
}

/// The state of a replica's circuit while it is open or half open.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct OpenCircuit {
    pub began: Millis,
    /// When the cooldown after the replica's latest probe ends.
    pub rest_until: Millis,
    /// How many probes have succeeded since the circuit became half open.
    pub successes: u16,
    /// Whether the replica takes turns to probe. One that is idle, or that started during the outage and has had its
    /// one probe, doesn't.
    pub probes: bool,
}

impl Report {
    pub(super) fn is_troubled(&self) -> bool {
        self.failures.is_some() || self.unanswered.is_some() || self.outage.is_some()
    }

    /// Returns when the replica's failures, overdue calls or outage began, whichever was first.
    pub(super) fn trouble_began(&self) -> Option<Millis> {
        let runs = [self.failures, self.unanswered].into_iter().flatten().map(|run| run.first);
        runs.chain(self.outage.map(|outage| outage.began)).min()
    }

    /// Returns whether this report has news since `earlier`. A newer success or another rate of calls is not news.
    pub(super) fn differs(&self, earlier: &Self) -> bool {
        let news = |report: &Self| Self { success: None, calls_a_second: 0.0, ..*report };
        news(self) != news(earlier)
    }

    /// Returns the report with `by` added to all its times, which moves it from one clock to another.
    pub(super) fn shifted(self, by: Millis) -> Self {
        self.with_times(|time| time.saturating_add(by), |time| time.saturating_add(by))
    }

    /// Makes a received report safe to use, whatever Valkey held: no event is in the future or over a year old, and no
    /// cooldown is longer than `longest`.
    pub(super) fn bounded(self, longest: Duration) -> Self {
        const YEAR: Millis = 365 * 86_400_000;
        self.with_times(|time| time.clamp(-YEAR, 0), |time| time.clamp(-YEAR, millis(longest)))
    }

    /// Returns the report with `future` applied to the end of the cooldown, and `past` to every other time.
    fn with_times(self, past: impl Fn(Millis) -> Millis, future: impl Fn(Millis) -> Millis) -> Self {
        let run = |run: Streak| Streak { first: past(run.first), latest: past(run.latest), ..run };
        let outage =
            |open: OpenCircuit| OpenCircuit { began: past(open.began), rest_until: future(open.rest_until), ..open };
        Self {
            failures: self.failures.map(run),
            unanswered: self.unanswered.map(run),
            success: self.success.map(&past),
            answered_again: self.answered_again.map(&past),
            recovered: self.recovered.map(&past),
            outage: self.outage.map(outage),
            calls_a_second: self.calls_a_second,
        }
    }
}
