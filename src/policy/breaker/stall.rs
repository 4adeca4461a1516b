//! Detects a hanging gateway, for `slow_call = "auto"`, by watching the calls that have no response and that no later
//! call has overtaken. A short wait of several such calls is a silence, and a long one is a stall.

use std::collections::VecDeque;
use std::time::Duration;

use super::TrafficStats;
use crate::policy::Moment;

/// How many calls must wait too long to make a stall.
pub const STALLED_CALLS: usize = 5;
/// The shortest wait that can be a stall, however quick the route usually is.
pub const SHORTEST_STALL: Duration = Duration::from_secs(3);
/// The shortest wait that can be a stall on a route with too few successes to know its latency.
const STALL_OF_UNKNOWN_ROUTE: Duration = Duration::from_secs(10);
/// How many calls must wait longer than usual to make a silence.
const SILENT_CALLS: usize = 3;
/// The shortest wait that can be a silence. A shorter one may be a hiccup of this machine.
pub const SHORTEST_SILENCE: Duration = Duration::from_millis(100);
/// How unlikely the waits must be to make a silence, as -ln of the probability. This is one chance in 160,000.
const SURPRISE: f64 = 12.0;
/// The shortest interval between two checks for a silence.
const SILENCE_CHECK_EVERY: Duration = Duration::from_millis(10);
/// The most calls that are watched at once. A stall shows in any sample, so watching more would only cost time.
const SAMPLE: usize = 128;
/// When the calls of this many tenants hang, the gateway is at fault. Fewer may hang for reasons of their own.
const SEVERAL_TENANTS: usize = 3;

#[derive(Debug, Default)]
pub struct Stall {
    /// The watched calls, oldest first.
    waiting: VecDeque<WatchedCall>,
    /// When a good response last came outside a silence, or a silence last ended. A stall is timed from no earlier.
    pub latest_response: Moment,
    /// When [`Self::check`] is next due. No stall can be complete sooner, so ordinary calls needn't look for one.
    pub check_at: Option<Moment>,
    /// The earliest time for the next check for a silence.
    pub silence_check_at: Moment,
}

#[derive(Debug)]
struct WatchedCall {
    number: u64,
    since: Moment,
    tenant: u64,
}

impl Stall {
    /// Returns how long calls must wait, with no success meanwhile, to make a stall on this route.
    pub fn limit(traffic: &TrafficStats) -> Duration {
        let least = if traffic.knows_latency() { SHORTEST_STALL } else { STALL_OF_UNKNOWN_ROUTE };
        traffic.unusual_latency().max(traffic.false_alarm() * 2).max(least)
    }

    pub fn watch(&mut self, number: u64, tenant: u64, now: Moment) {
        if self.waiting.len() < SAMPLE {
            self.waiting.push_back(WatchedCall { number, since: now, tenant });
            self.check_at.get_or_insert(now + SHORTEST_STALL);
        }
    }

    /// Stops watching a call. Returns whether it was being watched.
    pub fn end(&mut self, number: u64) -> bool {
        self.waiting.binary_search_by_key(&number, |call| call.number).map(|index| self.waiting.remove(index)).is_ok()
    }

    /// Stops watching the calls before `number`. A later call got through, so their slowness is no sign of a stall.
    pub fn overtake(&mut self, number: u64) {
        while self.waiting.pop_front_if(|call| call.number < number).is_some() {}
    }

    /// Returns the limit that the calls have outwaited, if the route has stalled. Otherwise schedules the next check.
    pub fn check(&mut self, traffic: &TrafficStats, now: Moment) -> Option<Duration> {
        let limit = Self::limit(traffic);
        let due = self.waiting.get(STALLED_CALLS - 1).map(|call| call.since.max(self.latest_response) + limit);
        // A response can lower the limit, so the next check is never more than the shortest stall away.
        self.check_at = due.filter(|&due| due > now).map(|due| due.min(now + SHORTEST_STALL));
        // Until a call has succeeded the usual latency is unknown, so only timeouts can show a hang.
        due.filter(|&due| due <= now && traffic.has_succeeded()).map(|_| limit)
    }

    /// Returns whether it is time to call [`Self::is_silent`], and if so schedules the next time. This cheap test
    /// spares most calls the costlier one.
    pub fn is_silence_check_due(&mut self, now: Moment) -> bool {
        let is_due = now >= self.silence_check_at && self.oldest().is_some_and(|since| now >= since + SHORTEST_SILENCE);
        if is_due {
            self.silence_check_at = now + SILENCE_CHECK_EVERY;
        }
        is_due
    }

    /// Returns whether the watched calls have waited too long for chance to explain it.
    pub fn is_silent(&self, traffic: &TrafficStats, now: Moment) -> bool {
        if !traffic.knows_latency() {
            return self.waited(Self::limit(traffic), now) >= STALLED_CALLS;
        }
        // When a gateway slows down, the average rises sooner than the median.
        let usual = traffic.median().max(Duration::from_secs_f64(traffic.average));
        let waits = self.waiting.iter().map(|call| now.saturating_sub(call.since));
        self.waited(usual, now) >= SILENT_CALLS && traffic.surprise(waits) >= SURPRISE
    }

    /// Returns when the oldest watched call was admitted.
    pub fn oldest(&self) -> Option<Moment> {
        self.waiting.front().map(|call| call.since)
    }

    /// Returns how many of the watched calls have waited for at least `time`.
    pub fn waited(&self, time: Duration, now: Moment) -> usize {
        self.waiting.partition_point(|call| call.since + time <= now)
    }

    /// Returns the ids of the watched calls' tenants, or `None` if there are three or more.
    pub fn few_tenants(&self) -> Option<Vec<u64>> {
        let mut tenants = Vec::new();
        for WatchedCall { tenant, .. } in &self.waiting {
            if !tenants.contains(tenant) {
                tenants.push(*tenant);
            }
            if tenants.len() == SEVERAL_TENANTS {
                return None;
            }
        }
        Some(tenants)
    }
}
