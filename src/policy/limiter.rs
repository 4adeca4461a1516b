//! A route's limit on calls in flight. Calls that hang give up their places, so that they can't outlast an outage.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Moment;

pub const DEFAULT_MAX_IN_FLIGHT: u32 = 512;
/// A call is overdue after this long, and after four times the route's quickest recent answer.
const SHORTEST_HANG: Duration = Duration::from_secs(2);
const FAR_BEYOND: u32 = 4;
/// The quickest answer doubles in 200 slower ones.
const FADE: f64 = 1.00347;
/// While every place is taken and nothing is answered, this is how often a call goes out to test the gateway.
const TRIAL_EVERY: Duration = Duration::from_secs(1);
/// A route may hold this many of the shared places for each that is free, so that the others always find some.
const SHARE: usize = 8;
/// Places beyond `max_connections`, for calls that go out past hung ones. Trials leave half of them for the recovery.
pub const SPARE: usize = 32;
/// An overdue call may be only slow, and cutting it off puts a payment in doubt. So one whose caller waits is cut off
/// only for a trial, once nothing has been answered for this many times as long as makes a call overdue.
const SILENT_FOR: u32 = 4;

/// The places that all routes draw on: one for each of `max_connections`.
#[derive(Clone, Copy, Debug)]
pub struct Shared {
    pub free: usize,
    /// The same, with the spare ones.
    pub free_or_spare: usize,
    pub has_other_routes: bool,
}

impl Shared {
    pub fn of(used: usize, limit: usize, spare: usize, has_other_routes: bool) -> Self {
        Self {
            free: limit.saturating_sub(used),
            free_or_spare: limit.saturating_add(spare).saturating_sub(used),
            has_other_routes,
        }
    }
}

/// What the limiter knows of a call that is waiting for the upstream.
pub trait Waiter {
    fn is_abandoned(&self) -> bool;
    /// Ends its wait before its `timeout`.
    fn cut_off(&self);
    /// Has it drop the copy of its request that it keeps for another attempt.
    fn release_body(&self);
}

/// A waiter that the limiter shares with its call, which may run on another thread.
pub type SharedWaiter = Arc<dyn Waiter + Send + Sync>;

impl<W: Waiter + ?Sized> Waiter for Arc<W> {
    fn is_abandoned(&self) -> bool {
        W::is_abandoned(self)
    }

    fn cut_off(&self) {
        W::cut_off(self);
    }

    fn release_body(&self) {
        W::release_body(self);
    }
}

/// A call's place. It can't be copied, so it is released once.
#[derive(Debug)]
pub struct ConcurrencyPermit {
    admitted: Moment,
    /// The number of its entry, while it waits.
    wait: Option<u64>,
}

struct Wait<W> {
    number: u64,
    since: Moment,
    waiter: W,
}

pub struct Limiter<W> {
    max_in_flight: usize,
    in_flight: usize,
    /// Oldest first.
    waits: VecDeque<Wait<W>>,
    next_number: u64,
    /// When the latest call to get a good answer was admitted.
    healthy_at: Moment,
    latest_answer: Moment,
    quickest: Option<Duration>,
    next_trial: Moment,
}

/// How a call gets a place.
#[derive(Default)]
struct Plan {
    is_trial: bool,
    /// The index of the wait that has to end for it.
    cut_off: Option<usize>,
}

impl<W: Waiter> Limiter<W> {
    pub fn new(max_in_flight: u32) -> Self {
        Self {
            max_in_flight: max_in_flight as usize,
            in_flight: 0,
            waits: VecDeque::new(),
            next_number: 0,
            healthy_at: Moment::ZERO,
            latest_answer: Moment::ZERO,
            quickest: None,
            next_trial: Moment::ZERO,
        }
    }

    pub fn set_max_in_flight(&mut self, max_in_flight: u32) {
        self.max_in_flight = max_in_flight as usize;
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn longest_wait(&self, now: Moment) -> Option<Duration> {
        self.waits.front().map(|wait| now.saturating_sub(wait.since))
    }

    pub fn has_place(&self, shared: Shared, now: Moment) -> bool {
        self.plan(shared, now).is_some()
    }

    pub fn admit(&mut self, waiter: W, shared: Shared, now: Moment) -> Option<ConcurrencyPermit> {
        let plan = self.plan(shared, now)?;
        if plan.is_trial {
            self.next_trial = now + TRIAL_EVERY;
        }
        if let Some(wait) = plan.cut_off.and_then(|index| self.waits.remove(index)) {
            wait.waiter.cut_off();
        }
        self.in_flight += 1;
        let mut concurrency_permit = ConcurrencyPermit { admitted: now, wait: None };
        self.start_waiting(&mut concurrency_permit, waiter, now);
        Some(concurrency_permit)
    }

    /// For a call whose answer has begun, and has gone silent.
    pub fn start_waiting(&mut self, concurrency_permit: &mut ConcurrencyPermit, waiter: W, now: Moment) {
        self.stop_waiting(concurrency_permit);
        // Workers read the clock before they take the lock.
        let since = self.waits.back().map_or(now, |latest| latest.since.max(now));
        self.waits.push_back(Wait { number: self.next_number, since, waiter });
        concurrency_permit.wait = Some(self.next_number);
        self.next_number += 1;
    }

    /// For a call that kept its place while it waited to be sent.
    pub fn send_late(&mut self, concurrency_permit: &mut ConcurrencyPermit, waiter: W, now: Moment) {
        concurrency_permit.admitted = now;
        self.start_waiting(concurrency_permit, waiter, now);
    }

    pub fn stop_waiting(&mut self, concurrency_permit: &mut ConcurrencyPermit) {
        if let Some(Ok(index)) =
            concurrency_permit.wait.take().map(|own| self.waits.binary_search_by_key(&own, |wait| wait.number))
        {
            self.waits.remove(index);
        }
    }

    pub fn release(&mut self, mut concurrency_permit: ConcurrencyPermit, was_answered_well: bool, now: Moment) {
        self.stop_waiting(&mut concurrency_permit);
        self.in_flight -= 1;
        if was_answered_well {
            let latency = now.saturating_sub(concurrency_permit.admitted);
            self.healthy_at = self.healthy_at.max(concurrency_permit.admitted);
            self.latest_answer = now;
            self.quickest = Some(self.quickest.map_or(latency, |quickest| latency.min(quickest.mul_f64(FADE))));
        }
    }

    /// Whether the call is left over from a hang that has ended, so that its failure says nothing about the present:
    /// calls are answered, and none has hung for half as long as it has waited.
    pub fn is_left_over(&self, concurrency_permit: &ConcurrencyPermit, now: Moment) -> bool {
        let latest_hang =
            self.overdue(now).checked_sub(1).map_or(concurrency_permit.admitted, |index| self.waits[index].since);
        let healthy_for = self.healthy_at.saturating_sub(latest_hang.max(concurrency_permit.admitted));
        healthy_for > (now.saturating_sub(concurrency_permit.admitted) / 2).max(self.patience() + TRIAL_EVERY)
    }

    /// Takes back the memory that overdue calls hold, as far as that leaves no further caller in doubt.
    pub fn release_bodies(&self, now: Moment) {
        for Wait { waiter, .. } in self.waits.range(..self.overdue(now)) {
            if waiter.is_abandoned() { waiter.cut_off() } else { waiter.release_body() }
        }
    }

    fn plan(&self, shared: Shared, now: Moment) -> Option<Plan> {
        let has_share =
            if shared.has_other_routes { self.in_flight < shared.free.saturating_mul(SHARE) } else { shared.free > 0 };
        if has_share && self.in_flight < self.max_in_flight {
            return Some(Plan::default());
        }
        // An overdue call that a later one has overtaken is hung, and no load on a gateway that is answering.
        let overdue = self.overdue(now);
        let hung = overdue.min(self.waits.partition_point(|wait| wait.since < self.healthy_at));
        let without = |calls: usize, is_trial| {
            if calls == 0 || self.in_flight - calls >= self.max_in_flight {
                return None;
            }
            // An abandoned call is in doubt already.
            let abandoned = || self.waits.range(..calls).position(|wait| wait.waiter.is_abandoned());
            let cut_off = match if has_share { None } else { abandoned() } {
                Some(abandoned) => Some(abandoned),
                None if has_share || shared.free_or_spare > if is_trial { SPARE / 2 } else { 0 } => None,
                None if is_trial
                    && now >= self.latest_answer.max(self.waits[0].since) + SILENT_FOR * self.patience() =>
                {
                    Some(0)
                }
                None => return None,
            };
            Some(Plan { is_trial, cut_off })
        };
        without(hung, false).or_else(|| without(overdue, true).filter(|_| now >= self.next_trial))
    }

    /// How many of the waits are.
    pub fn overdue(&self, now: Moment) -> usize {
        let patience = self.patience();
        self.waits.partition_point(|wait| wait.since + patience <= now)
    }

    fn patience(&self) -> Duration {
        self.quickest.map_or(SHORTEST_HANG, |quickest| (quickest * FAR_BEYOND).max(SHORTEST_HANG))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Awaited;

    impl Waiter for Awaited {
        fn is_abandoned(&self) -> bool {
            false
        }

        fn cut_off(&self) {
            panic!("a call that would have been answered was cut off");
        }

        fn release_body(&self) {}
    }

    #[test]
    fn a_route_that_is_full_of_slow_calls_among_quick_ones_refuses_and_cuts_none_off() {
        [6000, 12_000].into_iter().for_each(refuses_and_cuts_none_off);
    }

    fn refuses_and_cuts_none_off(slow: u64) {
        let (mut limiter, mut calls, mut refused) = (Limiter::new(128), Vec::new(), 0);
        for step in 0..3000 {
            let now = Duration::from_millis(10) * step;
            for (_, concurrency_permit) in calls.extract_if(.., |(ends, _)| *ends <= now) {
                limiter.release(concurrency_permit, true, now);
            }
            let takes = Duration::from_millis(if step.is_multiple_of(2) { slow } else { 50 });
            match limiter.admit(Awaited, Shared::of(calls.len(), 256, SPARE, true), now) {
                Some(concurrency_permit) => calls.push((now + takes, concurrency_permit)),
                None => refused += 1,
            }
        }
        assert!((1..2000).contains(&refused), "the route must fill, and still serve calls: {refused}");
    }
}
