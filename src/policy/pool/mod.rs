//! Decides which connections to a gateway are used, kept, replaced and closed, so that a payment neither waits for a
//! handshake nor is written to a connection that the gateway is closing.
//!
//! A *spare* is a connection that is opened before any call needs it. A *scout* is a connection that has been idle for
//! too long to be trusted. It takes no call, and stays open only to show when the gateway closes it. While a scout is
//! open, every younger connection of its kind is safe too, so the gateway's idle limit is learned at no payment's risk.
//!
//! All moments here are uptimes, because a connection goes on ageing at the gateway while breakerd is paused.

mod idle_limit;
mod spares;
#[cfg(test)]
mod tests;
mod tolerance;

use std::collections::VecDeque;
use std::time::Duration;

use idle_limit::{ASSUMED, CloseLimit, SilentLimit};
use spares::{Backoff, Spares};
use tolerance::Tolerance;

use super::{Moment, next_multiple};

/// While calls are in flight, the pool is reviewed at each multiple of this, because their connections come back unannounced.
const REVIEW_EVERY: Duration = Duration::from_millis(250);
/// Deadlines that are closer together than this share one review.
const CLOSEST_REVIEWS: Duration = Duration::from_millis(20);
/// This is added to a handshake's time, to allow for late timers at both ends.
const SLACK: Duration = Duration::from_millis(50);
/// A connection is replaced this long before its greatest age, since a call may have it for seconds just then.
const BEFORE_RETIREMENT: Duration = Duration::from_secs(5);

/// The times that decide what becomes of one connection.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionAge {
    pub opened: Moment,
    /// The connection takes no request after this moment.
    pub retires_at: Moment,
    /// This is `None` while the connection is carrying a request.
    pub idle_since: Option<Moment>,
    /// This is the upstream's `idle_timeout`, or less if the gateway has asked for less.
    pub idle_timeout: Duration,
    /// The connection has carried a request. Gateways often have another idle limit for one that has not.
    pub was_used: bool,
}

/// How a connection had been waiting when a request was written to it. The default describes a new connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Idleness {
    pub duration: Duration,
    pub was_used: bool,
}

impl ConnectionAge {
    /// Returns the age of a connection that has just been opened.
    pub fn new(retires_at: Moment, idle_timeout: Duration, now: Moment) -> Self {
        Self { opened: now, retires_at, idle_since: Some(now), idle_timeout, was_used: false }
    }

    pub fn idleness(&self, now: Moment) -> Idleness {
        Idleness { duration: self.idle_for(now), was_used: self.was_used }
    }

    fn idle_for(&self, now: Moment) -> Duration {
        self.idle_since.map_or(Duration::ZERO, |since| now.saturating_sub(since))
    }

    /// Returns when the settings say that the connection must be closed, if it stays idle.
    fn closes_at(&self, now: Moment) -> Moment {
        self.retires_at.min(self.idle_since.unwrap_or(now) + self.idle_timeout)
    }
}

/// What the pool needs to know about a connection.
pub trait Pooled {
    /// Calls share such a connection, as in HTTP/2, and it stays in the pool while they use it.
    const IS_SHARED: bool;

    fn age(&self) -> ConnectionAge;

    /// Returns how many calls the connection can carry at once.
    fn capacity(&self) -> usize;
}

/// What a [review](ConnectionPool::review) asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Review {
    /// This many spares should be opened now. Pass the result of each to [`ConnectionPool::end_opening`].
    pub spares: usize,
    /// The next review is due at this moment, or sooner if a connection is closed or opened.
    pub next: Option<Moment>,
}

/// One upstream's connections of one HTTP version. Each worker has its own, and all share what is learned.
///
/// For each call, use [`note_call`](Self::note_call), and then [`take`](Self::take) or [`usable`](Self::usable). Tell
/// the pool whether the request had a response, and [`add`](Self::add) an HTTP/1.1 connection again afterwards.
pub struct ConnectionPool<C> {
    workers: Box<[WorkerPool<C>]>,
    limits: Limits<C>,
    backoff: Backoff,
    tolerance: Tolerance,
}

struct WorkerPool<C> {
    /// The connection that was added last is at the back.
    connections: VecDeque<C>,
    spares: Spares,
    next_review: Option<Moment>,
}

/// What is known about the gateway's idle limits. Both arrays are indexed by [`ConnectionAge::was_used`].
struct Limits<C> {
    keeps_warm: bool,
    scouts: [Option<C>; 2],
    closes: [CloseLimit; 2],
    silent: SilentLimit,
    /// Opening a connection takes about this long, which is at least one round trip.
    handshake: Duration,
}

impl<C: Pooled> ConnectionPool<C> {
    pub fn new(workers: usize, keeps_warm: bool, has_tls: bool) -> Self {
        let worker = |_| WorkerPool { connections: VecDeque::new(), spares: Spares::default(), next_review: None };
        let (scouts, closes, silent, handshake) = Default::default();
        let limits = Limits { keeps_warm, scouts, closes, silent, handshake };
        let tolerance = Tolerance::new(has_tls, C::IS_SHARED);
        Self { workers: (0..workers).map(worker).collect(), limits, backoff: Backoff::default(), tolerance }
    }

    /// Takes over the traffic and the learned limits of the pool that a reload replaces, but none of its connections.
    pub fn inherit(&mut self, earlier: &Self) {
        let Limits { closes, silent, handshake, .. } = earlier.limits;
        (self.limits.closes, self.limits.silent, self.limits.handshake) = (closes, silent, handshake);
        self.tolerance = earlier.tolerance;
        for (own, earlier) in self.workers.iter_mut().zip(&earlier.workers) {
            own.spares = earlier.spares.successor();
        }
    }

    /// Notes a call, which makes `in_flight` on this worker. Returns whether the pool should be reviewed at once.
    pub fn note_call(&mut self, worker: usize, in_flight: usize, now: Moment) -> bool {
        let own = &mut self.workers[worker];
        let is_new_peak = own.spares.note_call(in_flight, now);
        let is_due =
            is_new_peak && self.limits.keeps_warm || own.next_review.is_none_or(|due| due > now + REVIEW_EVERY);
        if is_due {
            own.next_review = Some(now);
        }
        is_due
    }

    /// Takes an HTTP/1.1 connection for one of `in_flight` calls.
    ///
    /// The connections that are wanted take turns, so that traffic keeps them open and they need no replacing. Any
    /// beyond those are left to fall idle.
    pub fn take(&mut self, worker: usize, in_flight: usize, now: Moment) -> Option<C> {
        let WorkerPool { connections, spares, .. } = &mut self.workers[worker];
        let in_turn = if self.limits.keeps_warm { spares.wanted_idle(in_flight, now) + 1 } else { 1 };
        let first = connections.len().saturating_sub(in_turn);
        let mut by_preference = (first..connections.len()).chain((0..first).rev());
        let index = by_preference.find(|&index| now < self.limits.usable_until(connections[index].age(), now))?;
        connections.remove(index)
    }

    /// Returns the HTTP/2 connections that may take a new stream, oldest first, so that those from a peak fall idle.
    pub fn usable(&self, worker: usize, now: Moment) -> impl Iterator<Item = &C> {
        let is_usable = move |connection: &&C| now < self.limits.usable_until(connection.age(), now);
        self.workers[worker].connections.iter().filter(is_usable)
    }

    pub fn add(&mut self, worker: usize, connection: C) {
        if connection.age().was_used {
            self.tolerance.note_kept_connection();
        }
        self.workers[worker].connections.push_back(connection);
    }

    /// Notes how long it took to open a connection, for a call or as a spare.
    pub fn note_handshake(&mut self, took: Duration) {
        // Erring towards a slow handshake only replaces connections a little early.
        self.limits.handshake = took.max((self.limits.handshake * 3 + took) / 4);
        self.tolerance.note_handshake(self.limits.has_scout());
    }

    /// Counts a connection as a spare that is being opened, because its call has found another meanwhile.
    pub fn adopt_opening(&mut self, worker: usize) {
        self.workers[worker].spares.opening += 1;
    }

    /// Ends the opening of a spare, with its connection if there is one.
    pub fn end_opening(&mut self, worker: usize, connection: Option<C>, now: Moment) {
        self.workers[worker].spares.opening -= 1;
        match connection {
            Some(connection) => self.add(worker, connection),
            None => self.note_failure(now),
        }
    }

    /// Notes that a connection could not be opened, or broke. Spares are held back for a while.
    pub fn note_failure(&mut self, now: Moment) {
        self.backoff.note_failure(now);
    }

    /// Notes that a request had a response.
    pub fn note_response(&mut self, idle: Idleness) {
        self.limits.silent.note_response(idle.duration);
        self.tolerance.note_response(self.limits.has_scout());
        self.backoff.is_suspended = false;
        // A gateway at its limit of connections still serves the old ones, so only a first response ends the backoff.
        if !idle.was_used {
            self.backoff = Backoff::default();
        }
    }

    /// Notes that a request had no response. If that sets a new limit on idle time, it returns the limit.
    pub fn note_loss(&mut self, idle: Idleness, now: Moment) -> Option<Duration> {
        self.limits.silent.note_loss(idle.duration, now)
    }

    /// Opens no spare until a call gets a response.
    pub fn suspend_spares(&mut self) {
        self.backoff.is_suspended = true;
    }

    /// Closes the connections that `keeps` rejects.
    pub fn retain(&mut self, mut keeps: impl FnMut(&C) -> bool) {
        for scout in &mut self.limits.scouts {
            scout.take_if(|scout| !keeps(scout));
        }
        for own in &mut self.workers {
            own.connections.retain(&mut keeps);
        }
    }

    /// Closes the idle connection that is needed least. Returns whether there was one.
    pub fn close_one(&mut self) -> bool {
        let close_oldest = |own: &mut WorkerPool<C>| {
            let oldest = own.connections.iter().position(|connection| connection.age().idle_since.is_some());
            oldest.and_then(|index| own.connections.remove(index)).is_some()
        };
        self.limits.scouts.iter_mut().any(|scout| scout.take().is_some()) || self.workers.iter_mut().any(close_oldest)
    }

    /// Learns from the connections that the gateway has closed, closes those that have expired, and decides on spares.
    /// `has_room` says that there is memory and a descriptor for a spare.
    pub fn review(
        &mut self,
        worker: usize,
        in_flight: usize,
        has_room: bool,
        now: Moment,
        mut is_closed: impl FnMut(&mut C) -> bool,
    ) -> Review {
        let Self { workers, limits, backoff, tolerance } = self;
        let own = &mut workers[worker];
        let may_be_blocked =
            limits.keeps_warm && tolerance.may_be_blocked() && in_flight > 0 && own.spares.has_long_call(now);
        if may_be_blocked {
            limits.scouts = [None, None];
            own.connections.clear();
        }
        let mut deadlines = Vec::new();
        for kind in 0..2 {
            let Some(mut scout) = limits.scouts[kind].take() else { continue };
            let age = scout.age();
            if is_closed(&mut scout) {
                limits.note_close(age, backoff, now);
            } else if now >= age.closes_at(now) {
                limits.closes[kind].note_survival(age.idle_for(now), limits.handshake + SLACK);
            } else {
                limits.scouts[kind] = Some(scout);
            }
        }

        let mut ready = 0;
        for _ in 0..own.connections.len() {
            let Some(mut connection) = own.connections.pop_front() else { break };
            let age = connection.age();
            let usable_until = limits.usable_until(age, now);
            if is_closed(&mut connection) {
                limits.note_close(age, backoff, now);
            } else if now < usable_until {
                let replaced_at = limits.replaced_at(age, usable_until, now);
                ready += if now < replaced_at { connection.capacity() } else { 0 };
                deadlines.push(if now < replaced_at { replaced_at } else { usable_until });
                own.connections.push_back(connection);
            } else if age.idle_since.is_some() && now < age.closes_at(now) {
                limits.scouts[usize::from(age.was_used)].get_or_insert(connection);
            }
        }
        deadlines.extend(limits.scouts.iter().flatten().map(|scout| scout.age().closes_at(now)));

        let missing = match &own.spares {
            _ if !limits.keeps_warm || backoff.is_suspended || may_be_blocked || !tolerance.allows_spares() => 0,
            spares if C::IS_SHARED => usize::from(ready < spares.wanted(now) && spares.opening == 0),
            spares => spares.missing(ready, in_flight, now),
        };
        let may_open_at = own.spares.next_opening(now).max(backoff.until);
        let spares = if has_room && now >= may_open_at { missing } else { 0 };
        if spares > 0 {
            own.spares.begin_opening(spares, now);
        } else if missing > 0 {
            deadlines.push(if has_room { may_open_at } else { may_open_at.max(now + 4 * REVIEW_EVERY) });
        }
        let soonest = deadlines.into_iter().min().map(|due| due.max(now + CLOSEST_REVIEWS));
        // A busy pool's deadlines can wait that long, since its connections are mostly taken before them.
        own.next_review = if in_flight > 0 { Some(next_multiple(REVIEW_EVERY, now)) } else { soonest };
        Review { spares, next: own.next_review }
    }
}

impl<C: Pooled> Limits<C> {
    fn has_scout(&self) -> bool {
        self.scouts.iter().any(Option::is_some)
    }

    /// Returns until when a connection may take a request. One that is in use counts as idle from now.
    fn usable_until(&self, age: ConnectionAge, now: Moment) -> Moment {
        let kind = usize::from(age.was_used);
        let since = age.idle_since.unwrap_or(now);
        let margin = self.handshake + SLACK;
        // Without spares, distrusting a connection would only make calls wait for a new one.
        let mut safe = self.closes[kind].safe().unwrap_or(if self.keeps_warm { ASSUMED } else { Duration::MAX });
        let scout_since = self.scouts[kind].as_ref().and_then(|scout| scout.age().idle_since);
        if scout_since.is_some_and(|scout_since| scout_since + margin <= since) {
            safe = safe.max(age.idle_timeout.saturating_sub(margin));
        }
        let safe = self.silent.cap(self.closes[kind].cap(safe, now), now);
        age.retires_at.min(since + safe.min(age.idle_timeout))
    }

    /// Returns when the opening of a connection's replacement must begin, so that it is ready in time.
    fn replaced_at(&self, age: ConnectionAge, usable_until: Moment, now: Moment) -> Moment {
        let lead = self.handshake + self.handshake / 4 + SLACK;
        // A new connection always counts as ready for a while, or each spare would at once ask for the next.
        let for_idleness = lead.min(usable_until.saturating_sub(age.idle_since.unwrap_or(now)) / 2);
        let for_age = lead.max(BEFORE_RETIREMENT).min(age.retires_at.saturating_sub(age.opened) / 4);
        (usable_until - for_idleness).min(age.retires_at - for_age)
    }

    fn note_close(&mut self, age: ConnectionAge, backoff: &mut Backoff, now: Moment) {
        let idle = age.idle_for(now);
        self.closes[usize::from(age.was_used)].note_close(idle, self.handshake + SLACK, now);
        // A gateway that closes a spare this soon is refusing it.
        if !age.was_used && idle < ASSUMED {
            backoff.note_failure(now);
        }
    }
}
