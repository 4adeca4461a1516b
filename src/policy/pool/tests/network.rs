//! Plays calls through a pool on a virtual clock, to a gateway that is a round trip away.

use std::collections::BTreeMap;
use std::time::Duration;

use super::super::*;

pub const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct Network {
    pub round_trip: Duration,
    /// The gateway closes a connection after this idle time, if it is unused and if it is used.
    pub idle_limits: [Duration; 2],
    /// A NAT silently drops a connection after this idle time.
    pub nat_limit: Duration,
    /// Between these moments, connecting fails.
    pub refuses: (Moment, Moment),
    /// Between these moments, the gateway responds to nothing.
    pub hangs: (Moment, Moment),
    /// At this moment, the gateway closes all its idle connections.
    pub restarts_at: Moment,
    pub keeps_warm: bool,
}

#[derive(Debug, Default)]
pub struct Counts {
    pub waited: usize,
    pub lost: usize,
    /// Each attempt to connect began at one of these moments.
    pub openings: Vec<Moment>,
    pub reviews: usize,
}

#[derive(Clone, Copy)]
struct Connection(ConnectionAge);

impl Pooled for Connection {
    const IS_SHARED: bool = false;

    fn age(&self) -> ConnectionAge {
        self.0
    }

    fn capacity(&self) -> usize {
        1
    }
}

enum Event {
    Call,
    /// A connection has opened, for a call or as a spare.
    Opened {
        is_spare: bool,
    },
    Responded(Connection, Idleness),
    Lost(Idleness, Loss),
    /// The gateway may have closed a connection, which wakes the pool's keeper.
    Close,
}

struct Run {
    network: Network,
    pool: ConnectionPool<Connection>,
    events: BTreeMap<(Moment, usize), Event>,
    scheduled: usize,
    next_review: Option<Moment>,
    in_flight: usize,
    counts: Counts,
}

impl Network {
    /// Makes calls at these moments, and goes on until `end`.
    pub fn play(self, calls: impl IntoIterator<Item = Moment>, end: Moment) -> Counts {
        let (events, scheduled, next_review, in_flight, counts) = Default::default();
        let pool = ConnectionPool::new(1, self.keeps_warm, true);
        let mut run = Run { network: self, pool, events, scheduled, next_review, in_flight, counts };
        for at in calls {
            run.schedule(at, Event::Call);
        }
        loop {
            let next_event = run.events.keys().next().map(|&(at, _)| at);
            let Some(now) = next_event.into_iter().chain(run.next_review).min().filter(|&now| now < end) else { break };
            let event = (next_event == Some(now)).then(|| run.events.pop_first()).flatten();
            if event.is_none_or(|(_, event)| run.handle(event, now)) {
                run.review(now);
            }
        }
        run.counts
    }

    /// Returns when the gateway's close of an idle connection reaches us, if nothing drops it first.
    fn close_seen_at(&self, age: ConnectionAge) -> Option<Moment> {
        let since = age.idle_since?;
        let limit = since + self.idle_limits[usize::from(age.was_used)];
        let close = if since < self.restarts_at { limit.min(self.restarts_at) } else { limit };
        (close - since < self.nat_limit).then_some(close)
    }
}

impl Run {
    fn schedule(&mut self, at: Moment, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    /// Returns whether the event asks for a review.
    fn handle(&mut self, event: Event, now: Moment) -> bool {
        match event {
            Event::Call => {
                self.in_flight += 1;
                let is_due = self.pool.note_call(0, self.in_flight, now);
                match self.pool.take(0, self.in_flight, now) {
                    Some(connection) => self.send(connection, now),
                    None => {
                        self.counts.waited += 1;
                        self.open(false, now);
                    }
                }
                return is_due;
            }
            Event::Opened { is_spare } => {
                let (from, until) = self.network.refuses;
                let age = ConnectionAge::new(now + Duration::from_secs(300), Duration::from_secs(30), now);
                let connection = Some(Connection(age)).filter(|_| !(from..until).contains(&now));
                self.pool.note_handshake(2 * self.network.round_trip);
                match connection {
                    _ if is_spare => {
                        self.watch(age);
                        self.pool.end_opening(0, connection, now);
                        return true;
                    }
                    Some(connection) => self.send(connection, now),
                    None => self.in_flight -= 1,
                }
            }
            Event::Responded(Connection(age), idle) => {
                let age = ConnectionAge { idle_since: Some(now), was_used: true, ..age };
                self.in_flight -= 1;
                self.pool.note_response(idle);
                self.pool.add(0, Connection(age));
                self.watch(age);
            }
            Event::Lost(idle, loss) => {
                self.in_flight -= 1;
                self.counts.lost += 1;
                self.pool.note_loss(idle, loss, now);
                self.pool.retain(|_| false);
                return true;
            }
            Event::Close => return true,
        }
        false
    }

    fn watch(&mut self, age: ConnectionAge) {
        if let Some(at) = self.network.close_seen_at(age).filter(|&at| at < age.opened + Duration::from_secs(400)) {
            self.schedule(at, Event::Close);
        }
    }

    fn open(&mut self, is_spare: bool, now: Moment) {
        self.counts.openings.push(now);
        self.schedule(now + 2 * self.network.round_trip, Event::Opened { is_spare });
    }

    fn send(&mut self, connection: Connection, now: Moment) {
        let (idle, responded) = (connection.0.idleness(now), now + self.network.round_trip);
        let (hangs_from, hangs_until) = self.network.hangs;
        match self.network.close_seen_at(connection.0) {
            // The close and the request have crossed.
            Some(close) if close <= responded => self.schedule(close.max(now), Event::Lost(idle, Loss::Ended)),
            _ if idle.duration >= self.network.nat_limit || (hangs_from..hangs_until).contains(&now) => {
                self.schedule(now + TIMEOUT, Event::Lost(idle, Loss::Silence));
            }
            _ => self.schedule(responded, Event::Responded(connection, idle)),
        }
    }

    fn review(&mut self, now: Moment) {
        let is_closed =
            |connection: &mut Connection| self.network.close_seen_at(connection.0).is_some_and(|at| at <= now);
        let review = self.pool.review(0, self.in_flight, true, false, now, is_closed);
        self.counts.reviews += 1;
        self.next_review = review.next;
        for _ in 0..review.spares {
            self.open(true, now);
        }
    }
}
