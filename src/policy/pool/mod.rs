//! Decides which connections to a gateway are used, kept, replaced and closed, so that a payment neither waits for a
//! handshake nor is written to a connection that the gateway is closing.
//!
//! A *spare* is a connection that is opened before any call needs it. A *scout* is one that takes no more calls, and
//! stays open only to show when the gateway closes it.
//!
//! All moments here are uptimes, because a connection goes on ageing at the gateway while breakerd is paused.

mod connection;
mod idle_limit;
mod lifetimes;
mod spares;
#[cfg(test)]
mod tests;
mod tolerance;

use std::collections::VecDeque;
use std::time::Duration;

pub use connection::{ConnectionAge, Idleness, Pooled};
use idle_limit::ASSUMED;
use lifetimes::Lifetimes;
use spares::{Backoff, Spares};
use tolerance::Tolerance;

use super::{Moment, next_multiple};

/// While calls are in flight, the pool is reviewed at each multiple of this, because their connections come back unannounced.
const REVIEW_EVERY: Duration = Duration::from_millis(250);
/// Deadlines that are closer together than this share one review.
const CLOSEST_REVIEWS: Duration = Duration::from_millis(20);
/// A call may leave the connection that it is opening to the pool only while fewer spares than this are being opened.
const MOST_ADOPTED: usize = 8;
/// A pool that has no room for a spare looks again after this long.
const LOOK_FOR_ROOM_AFTER: Duration = Duration::from_secs(1);

/// How a request came to have no response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Nothing came back, as when a NAT has forgotten the connection.
    Silence,
    /// The connection ended. The gateway or a NAT may have done that.
    Ended,
    /// The gateway wrote a 408, as some do when they close an idle connection.
    RequestTimeout,
}

/// What a [review](ConnectionPool::review) asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Review {
    /// This many spares should be opened now. Pass the result of each to [`ConnectionPool::end_opening`].
    pub spares: usize,
    /// The next review is due at this moment, or sooner if a connection is closed or opened.
    pub next: Option<Moment>,
    /// The gateway seems to allow only a few connections, so the pool keeps fewer.
    pub is_limited: bool,
}

/// One upstream's connections of one HTTP version. Each worker has its own, and all share what is learned.
///
/// For each call, use [`note_call`](Self::note_call), and then [`take`](Self::take) or [`usable`](Self::usable). Tell
/// the pool whether the request had a response, and [`add`](Self::add) an HTTP/1.1 connection again afterwards.
pub struct ConnectionPool<C> {
    workers: Box<[WorkerPool<C>]>,
    keeps_warm: bool,
    lifetimes: Lifetimes<C>,
    backoff: Backoff,
    tolerance: Tolerance,
}

struct WorkerPool<C> {
    /// The connection that was added last is at the back.
    connections: VecDeque<C>,
    spares: Spares,
    next_review: Option<Moment>,
}

impl<C: Pooled> ConnectionPool<C> {
    pub fn new(workers: usize, keeps_warm: bool, has_tls: bool) -> Self {
        let worker = |_| WorkerPool { connections: VecDeque::new(), spares: Spares::default(), next_review: None };
        Self {
            workers: (0..workers).map(worker).collect(),
            keeps_warm,
            lifetimes: Lifetimes::new(keeps_warm),
            backoff: Backoff::default(),
            tolerance: Tolerance::new(has_tls, C::IS_SHARED),
        }
    }

    /// Takes over the traffic and the learned limits of the pool that a reload replaces, but none of its connections.
    pub fn inherit(&mut self, earlier: &Self) {
        self.lifetimes.inherit(&earlier.lifetimes);
        self.tolerance = earlier.tolerance;
        for (own, earlier) in self.workers.iter_mut().zip(&earlier.workers) {
            own.spares = earlier.spares.successor();
        }
    }

    /// Notes a call, which makes `in_flight` on this worker. Returns whether the pool should be reviewed at once.
    pub fn note_call(&mut self, worker: usize, in_flight: usize, now: Moment) -> bool {
        if in_flight == 1 {
            self.tolerance.end_wait();
        }
        let own = &mut self.workers[worker];
        let is_new_peak = own.spares.note_call(in_flight, now);
        let is_due = is_new_peak && self.keeps_warm || own.next_review.is_none_or(|due| due > now + REVIEW_EVERY);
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
        let in_turn = if self.keeps_warm { spares.wanted_idle(in_flight, now) + 1 } else { 1 };
        let first = connections.len().saturating_sub(in_turn);
        let mut by_preference = (first..connections.len()).chain((0..first).rev());
        let index = by_preference.find(|&index| now < self.lifetimes.usable_until(connections[index].age(), now))?;
        connections.remove(index)
    }

    /// Returns the HTTP/2 connections that may take a new stream, oldest first, so that those from a peak fall idle.
    pub fn usable(&self, worker: usize, now: Moment) -> impl Iterator<Item = &C> {
        let is_usable = move |connection: &&C| now < self.lifetimes.usable_until(connection.age(), now);
        self.workers[worker].connections.iter().filter(is_usable)
    }

    pub fn add(&mut self, worker: usize, connection: C) {
        let age = connection.age();
        if !age.was_used || self.tolerance.may_keep(age.opened) {
            self.workers[worker].connections.push_back(connection);
        }
    }

    /// Notes how long it took to open a connection, for a call or as a spare.
    pub fn note_handshake(&mut self, took: Duration) {
        self.lifetimes.note_handshake(took);
        self.tolerance.note_handshake(self.lifetimes.scouts().count());
    }

    /// Returns whether a call that is opening a connection may take another. Its caller's next call may then open one
    /// more, so without a bound a few quick callers would open hundreds.
    pub fn may_adopt_opening(&self, worker: usize) -> bool {
        self.workers[worker].spares.opening < MOST_ADOPTED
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

    /// Notes that a connection broke. Spares are held back for a while.
    pub fn note_failure(&mut self, now: Moment) {
        self.backoff.note_failure(now);
    }

    /// Notes that a connection could not be opened. Returns whether scouts were closed, in case they were the cause.
    pub fn note_refusal(&mut self, now: Moment) -> bool {
        self.backoff.note_failure(now);
        let had_scouts = self.lifetimes.scouts().count() > 0;
        if self.has_idle() {
            self.tolerance.note_refusal(now);
            self.lifetimes.set_scouting(false);
        }
        had_scouts
    }

    /// Notes that a request had a response, which shows that the gateway works and that this idle time is safe.
    pub fn note_response(&mut self, idle: Idleness) {
        self.lifetimes.silent.note_response(idle.duration);
        self.tolerance.note_response(self.lifetimes.scouts().count());
        self.backoff.is_suspended = false;
        // A gateway at its limit of connections still serves the old ones, so only a first response ends the backoff.
        if !idle.was_used {
            self.backoff = Backoff::default();
        }
    }

    /// Notes that a request had no response. If that suggests a NAT, it returns the new limit on idle time.
    pub fn note_loss(&mut self, idle: Idleness, loss: Loss, now: Moment) -> Option<Duration> {
        if loss != Loss::Silence {
            self.lifetimes.note_close(idle, now);
        }
        if loss == Loss::RequestTimeout { None } else { self.lifetimes.silent.note_loss(idle.duration, now) }
    }

    /// Opens no spare until a call gets a response.
    pub fn suspend_spares(&mut self) {
        self.backoff.is_suspended = true;
    }

    /// Closes the connections that `keeps` rejects.
    pub fn retain(&mut self, mut keeps: impl FnMut(&C) -> bool) {
        self.lifetimes.retain_scouts(&mut keeps);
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
        self.lifetimes.close_scout() || self.workers.iter_mut().any(close_oldest)
    }

    /// Learns from the connections that the gateway has closed, closes those that have expired, and decides on spares.
    /// `has_room` says that there is memory and a descriptor for a spare, and `is_connecting` that a handshake is under way.
    pub fn review(
        &mut self,
        worker: usize,
        in_flight: usize,
        has_room: bool,
        is_connecting: bool,
        now: Moment,
        mut is_closed: impl FnMut(&mut C) -> bool,
    ) -> Review {
        if self.keeps_warm && in_flight > 0 && self.tolerance.is_blocked(self.has_idle(), is_connecting, now) {
            self.retain(|_| false);
        }
        let is_limited = self.tolerance.is_limited(now);
        self.lifetimes.set_scouting(self.keeps_warm && !is_limited);
        for closed in self.lifetimes.review_scouts(now, &mut is_closed) {
            self.note_close(closed, now);
        }
        let (ready, mut deadlines) = self.review_connections(worker, now, is_closed);
        deadlines.extend(self.lifetimes.scouts().map(|scout| scout.closes_at(now)));

        let own = &mut self.workers[worker];
        let wants_spares = self.keeps_warm && self.tolerance.allows_spares() && !self.backoff.is_suspended;
        let missing = match &own.spares {
            _ if !wants_spares => 0,
            spares if is_limited => {
                spares.wanted(now).min(1).saturating_sub(own.connections.len() + in_flight + spares.opening)
            }
            spares if C::IS_SHARED => usize::from(ready < spares.wanted(now) && spares.opening == 0),
            spares => spares.missing(ready, in_flight, now),
        };
        let room_at = if has_room { now } else { now + LOOK_FOR_ROOM_AFTER };
        let may_open_at = own.spares.next_opening(now).max(self.backoff.until).max(room_at);
        let spares = if now >= may_open_at { missing } else { 0 };
        if spares > 0 {
            own.spares.begin_opening(spares, now);
        } else if missing > 0 {
            deadlines.push(may_open_at);
        }
        let soonest = deadlines.into_iter().min().map(|due| due.max(now + CLOSEST_REVIEWS));
        // A busy pool's deadlines can wait for its regular review, since its connections are mostly taken before them.
        own.next_review = if in_flight > 0 { Some(next_multiple(REVIEW_EVERY, now)) } else { soonest };
        Review { spares, next: own.next_review, is_limited }
    }

    /// Removes a worker's connections that are closed or no longer usable. Returns how many calls the others can carry
    /// until a spare could be open, and the moments at which that changes.
    fn review_connections(
        &mut self,
        worker: usize,
        now: Moment,
        mut is_closed: impl FnMut(&mut C) -> bool,
    ) -> (usize, Vec<Moment>) {
        let (mut ready, mut deadlines, mut closed) = (0, Vec::new(), Vec::new());
        for mut connection in std::mem::take(&mut self.workers[worker].connections) {
            let age = connection.age();
            let usable_until = self.lifetimes.usable_until(age, now);
            if is_closed(&mut connection) {
                closed.push(age);
            } else if now < usable_until {
                let replaced_at = self.lifetimes.replaced_at(age, usable_until);
                ready += if now < replaced_at { connection.capacity() } else { 0 };
                deadlines.push(if now < replaced_at { replaced_at } else { usable_until });
                self.workers[worker].connections.push_back(connection);
            } else {
                self.lifetimes.offer_scout(connection, now);
            }
        }
        // These are noted last, because what a close means depends on which connections are still open.
        for age in closed {
            self.note_close(age, now);
        }
        (ready, deadlines)
    }

    fn note_close(&mut self, age: ConnectionAge, now: Moment) {
        self.lifetimes.note_close(age.idleness(now), now);
        // A gateway that closes a spare this soon is refusing it.
        if !age.was_used && age.idle_for(now) < ASSUMED {
            self.note_refusal(now);
        }
    }

    fn has_idle(&self) -> bool {
        let mut connections = self.workers.iter().flat_map(|own| &own.connections);
        self.lifetimes.scouts().count() > 0 || connections.any(|connection| connection.age().idle_since.is_some())
    }
}
