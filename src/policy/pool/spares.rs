//! Decides how many connections one worker keeps ready, and when it may open a spare.

use std::time::Duration;

use crate::policy::Moment;

/// Connections are kept ready for this long after the latest call.
const WARM_FOR: Duration = Duration::from_secs(3600);
/// Recent traffic is that of the present period of this many seconds, and of the one before.
const PERIOD_SECONDS: u64 = 10;
/// While the upstream is quiet, spares are opened at least this far apart.
const QUIET_PACE: Duration = Duration::from_secs(1);
/// A quiet upstream's only connection is replaced if a call has it for this long. Most calls give it back sooner than
/// a spare could be ready.
const LONG_CALL: Duration = Duration::from_secs(1);
/// Spares are opened only while fewer than this many connections are ready or opening. After a batch, the gateway then
/// doesn't see thousands of connections being replaced for nothing.
const MOST_READY: usize = 16;
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// The calls that one worker has had, and the spares that it is opening.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spares {
    latest_call: Option<Moment>,
    /// These are the most calls in flight at once, in the latest call's period and in the one before.
    peaks: [usize; 2],
    pub opening: usize,
    next_quiet_opening: Moment,
}

impl Spares {
    /// Returns the state for a reloaded upstream, which goes on from this one's traffic.
    pub fn successor(self) -> Self {
        Self { opening: 0, ..self }
    }

    /// Notes a call, which makes `in_flight` in all. Returns whether that is more than recent traffic has had.
    pub fn note_call(&mut self, in_flight: usize, now: Moment) -> bool {
        let [present, earlier] = self.peaks_at(now);
        self.peaks = [present.max(in_flight), earlier];
        self.latest_call = Some(now);
        in_flight > present.max(earlier)
    }

    /// Returns for how many calls at once there should be connections: one when the upstream is quiet, and a few more
    /// than recent traffic has needed when it is busy.
    pub fn wanted(&self, now: Moment) -> usize {
        match self.peak(now) {
            _ if self.latest_call.is_none_or(|latest| now >= latest + WARM_FOR) => 0,
            0 | 1 => 1,
            peak => peak + (peak - 1).min(3) + peak / 16,
        }
    }

    /// Returns how many idle HTTP/1.1 connections there should be while calls have `in_flight` others.
    pub fn wanted_idle(&self, in_flight: usize, now: Moment) -> usize {
        let wanted = self.wanted(now);
        let has_waited = self.latest_call.is_some_and(|latest| now >= latest + LONG_CALL);
        wanted.saturating_sub(in_flight).max(usize::from(wanted > 0 && has_waited))
    }

    /// Returns how many HTTP/1.1 spares are missing when `ready` idle connections will last until a spare could be open.
    pub fn missing(&self, ready: usize, in_flight: usize, now: Moment) -> usize {
        self.wanted_idle(in_flight, now).min(MOST_READY).saturating_sub(ready + self.opening)
    }

    /// Returns the earliest moment at which the next spare may be opened.
    pub fn next_opening(&self, now: Moment) -> Moment {
        if self.peak(now) > 1 { now } else { self.next_quiet_opening }
    }

    pub fn begin_opening(&mut self, count: usize, now: Moment) {
        self.opening += count;
        self.next_quiet_opening = now + QUIET_PACE;
    }

    fn peak(&self, now: Moment) -> usize {
        let [present, earlier] = self.peaks_at(now);
        present.max(earlier)
    }

    fn peaks_at(&self, now: Moment) -> [usize; 2] {
        let period = |moment: Moment| moment.as_secs() / PERIOD_SECONDS;
        match self.latest_call.map(|latest| period(now).saturating_sub(period(latest))) {
            Some(0) => self.peaks,
            Some(1) => [0, self.peaks[0]],
            _ => [0, 0],
        }
    }
}

/// Holds spares back from a gateway that is failing. The default holds nothing back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    latest_pause: Duration,
    pub until: Moment,
    /// No spare is opened until a call gets a response.
    pub is_suspended: bool,
}

impl Backoff {
    /// Doubles the pause, unless one is still running: failures that come together count once.
    pub fn note_failure(&mut self, now: Moment) {
        if now >= self.until {
            self.latest_pause = (self.latest_pause * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
            self.until = now + self.latest_pause;
        }
    }
}
