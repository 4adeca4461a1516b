//! Decides until when each connection may take a request, and when its replacement must begin.
//!
//! A connection that has been idle for longer than is known to be safe becomes a scout. While a scout is open, every
//! younger connection of its kind is safe too, so the gateway's idle limit is learned at no payment's risk.

use std::time::Duration;

use super::connection::{ConnectionAge, Idleness, Pooled};
use super::idle_limit::{CloseLimit, SilentLimit};
use crate::policy::Moment;

/// This is added to a handshake's time, to allow for late timers at both ends.
const SLACK: Duration = Duration::from_millis(50);
/// A connection is replaced this long before its greatest age, since a call may have it for seconds just then.
const BEFORE_RETIREMENT: Duration = Duration::from_secs(5);

/// What is known of how long a gateway's connections last. Both arrays are indexed by [`ConnectionAge::was_used`].
pub struct Lifetimes<C> {
    is_scouting: bool,
    scouts: [Option<C>; 2],
    closes: [CloseLimit; 2],
    pub silent: SilentLimit,
    /// Opening a connection takes about this long, which is at least one round trip.
    handshake: Duration,
}

impl<C: Pooled> Lifetimes<C> {
    pub fn new(is_scouting: bool) -> Self {
        let (scouts, closes, silent, handshake) = Default::default();
        Self { is_scouting, scouts, closes, silent, handshake }
    }

    /// Takes over what was learned before a reload.
    pub fn inherit(&mut self, earlier: &Self) {
        self.closes = earlier.closes;
        self.silent = earlier.silent;
        self.handshake = earlier.handshake;
    }

    /// Returns until when a connection may take a request.
    pub fn usable_until(&self, age: ConnectionAge, now: Moment) -> Moment {
        let Some(since) = age.idle_since else { return age.retires_at };
        let kind = usize::from(age.was_used);
        let mut safe = self.closes[kind].safe(self.is_scouting, now);
        // The scout's close must reach us in time to stop a request on this connection.
        let scout_since = self.scouts[kind].as_ref().and_then(|scout| scout.age().idle_since);
        if scout_since.is_some_and(|scout_since| scout_since + self.margin() <= since) {
            safe = safe.max(age.idle_timeout.saturating_sub(self.margin()));
        }
        let safe = self.silent.cap(self.closes[kind].cap(safe, now), now);
        age.retires_at.min(since + safe.min(age.idle_timeout))
    }

    /// Returns when the opening of a connection's replacement must begin, so that it is ready by `usable_until`.
    pub fn replaced_at(&self, age: ConnectionAge, usable_until: Moment) -> Moment {
        let lead = self.margin() + self.handshake / 4;
        // A new connection always counts as ready for a while, or each spare would at once ask for the next.
        let for_idleness =
            age.idle_since.map_or(Duration::ZERO, |since| lead.min(usable_until.saturating_sub(since) / 2));
        let for_age = lead.max(BEFORE_RETIREMENT).min(age.retires_at.saturating_sub(age.opened) / 4);
        (usable_until - for_idleness).min(age.retires_at - for_age)
    }

    pub fn note_handshake(&mut self, took: Duration) {
        // Erring towards a slow handshake only replaces connections a little early.
        self.handshake = took.max((self.handshake * 3 + took) / 4);
    }

    /// Notes that the gateway has closed a connection.
    pub fn note_close(&mut self, idle: Idleness, now: Moment) {
        let margin = self.margin();
        self.closes[usize::from(idle.was_used)].note_close(idle.duration, margin, now);
    }

    /// Keeps a connection that is no longer usable as a scout, if one is needed and the settings let it stay open.
    pub fn offer_scout(&mut self, connection: C, now: Moment) {
        let age = connection.age();
        if self.is_scouting && age.idle_since.is_some() && now < age.closes_at(now) {
            self.scouts[usize::from(age.was_used)].get_or_insert(connection);
        }
    }

    /// Removes the scouts that have ended, and returns the ages of those that the gateway closed.
    pub fn review_scouts(&mut self, now: Moment, mut is_closed: impl FnMut(&mut C) -> bool) -> Vec<ConnectionAge> {
        let (margin, mut closed) = (self.margin(), Vec::new());
        for (slot, limit) in self.scouts.iter_mut().zip(&mut self.closes) {
            if let Some(scout) = slot.take_if(&mut is_closed) {
                closed.push(scout.age());
            } else if let Some(scout) = slot.take_if(|scout| now >= scout.age().closes_at(now)) {
                limit.note_survival(scout.age().idle_for(now), margin);
            }
        }
        closed
    }

    pub fn set_scouting(&mut self, is_scouting: bool) {
        self.is_scouting = is_scouting;
        self.retain_scouts(|_| is_scouting);
    }

    pub fn scouts(&self) -> impl Iterator<Item = ConnectionAge> {
        self.scouts.iter().flatten().map(C::age)
    }

    pub fn retain_scouts(&mut self, mut keeps: impl FnMut(&C) -> bool) {
        for scout in &mut self.scouts {
            scout.take_if(|scout| !keeps(scout));
        }
    }

    /// Closes one scout, and returns whether there was one.
    pub fn close_scout(&mut self) -> bool {
        self.scouts.iter_mut().any(|scout| scout.take().is_some())
    }

    /// Returns the time that a request and a close may need to pass each other, with some to spare.
    fn margin(&self) -> Duration {
        self.handshake + SLACK
    }
}
