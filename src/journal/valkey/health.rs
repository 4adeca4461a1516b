//! What operators and calls can know of this replica's connection to its fleet.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::fleet::Fleet;
use super::script::Reply;
use crate::clock;
use crate::journal::clock::JournalClock;
use crate::journal::gap::{Gap, GapCause};

/// A claim waits this long for Valkey. Once Valkey has been silent for longer, new claims no longer wait.
pub const CLAIM_WAIT: Duration = Duration::from_secs(2);
/// A difference of this many milliseconds between this host's clock and Valkey's is reported.
pub const LARGE_SKEW: u64 = 3000;

pub const MAY_EVICT: &str =
    "Valkey's maxmemory-policy is not noeviction, so each restart or failover counts as a loss of data";

#[derive(Clone, Default)]
pub struct Health {
    pub fleet_name: String,
    pub is_connected: bool,
    /// A replica that is starting knows enough to serve calls, although it may still be giving Valkey its keys.
    pub may_serve: bool,
    /// Valkey has every key that any replica has sent, so a key that it lacks is new.
    pub has_every_key: bool,
    pub gaps: FleetGaps,
    pub error: Option<String>,
    /// Valkey is there and refuses this replica, as it does for a wrong password.
    pub is_turned_away: bool,
    /// This says why breakerd can't keep its promises on this server.
    pub unsupported: Option<String>,
    /// This host's clock is this many milliseconds ahead of Valkey's.
    pub clock_skew: i64,
    pub may_evict: bool,
    /// Valkey has confirmed this replica's clean exit.
    pub has_left: bool,
}

/// The fleet's gaps, as the latest heartbeat found them.
#[derive(Clone, Copy, Default)]
pub struct FleetGaps {
    pub claims: Gap,
    pub keys: Gap,
    /// A silent replica may be sending keys that Valkey lacks. It takes no claim.
    pub silence: Gap,
}

impl FleetGaps {
    /// Parses the lines after the first in a heartbeat's result. Each has a gap's period and its end, on Valkey's clock.
    pub fn parse(result: &str, valkey_time: u64, clock: &JournalClock) -> Self {
        let now = clock.steady();
        let to_steady = |time: u64| now.saturating_add(time).saturating_sub(valkey_time);
        let gap = |number, cause| {
            let line = result.lines().nth(number).unwrap_or_default();
            let times: Vec<u64> = line.split(' ').filter_map(|time| time.parse().ok()).collect();
            let [from, to, ends] = times[..] else { return Gap::default() };
            // The script leaves a period open while a fleet moves.
            let cause = if to > valkey_time { GapCause::FleetMoving } else { cause };
            Gap { latest: to_steady(to), until: to_steady(ends), period: (from, to), cause }
        };
        Self {
            claims: gap(1, GapCause::ValkeyLoss),
            keys: gap(2, GapCause::ValkeyLoss),
            silence: gap(3, GapCause::SilentReplica),
        }
    }
}

impl Fleet {
    /// Returns whether Valkey is answering, so that a call should wait for it to confirm a write.
    pub fn is_usable(&self) -> bool {
        self.is_usable.load(Relaxed)
    }

    pub(super) fn set_usable(&self, is_usable: bool) {
        self.is_usable.store(is_usable, Relaxed);
    }

    /// Returns whether Valkey has been silent for so long that a claim would wait for it in vain.
    pub fn is_away(&self) -> bool {
        self.away_for().is_some()
    }

    /// Returns how long Valkey has been silent, if it is away.
    pub fn away_for(&self) -> Option<Duration> {
        let silence = (!self.is_usable()).then(|| clock::now().saturating_sub(*self.last_heard.lock()));
        silence.filter(|&silence| silence > CLAIM_WAIT)
    }

    /// Notes that Valkey has replied, and follows its clock.
    pub(super) fn note_reply(&self, reply: &Reply, round_trip: Duration) {
        *self.last_heard.lock() = clock::now();
        let is_first = !self.store.clock.follows_fleet();
        let skew = self.store.clock.follow_fleet(reply.time, round_trip);
        if is_first {
            // The holds from the folder were timed by this host's own clock.
            self.store.has_new_overrides.notify_one();
        }
        self.health.send_if_modified(|health| {
            if skew.unsigned_abs() >= LARGE_SKEW && health.clock_skew.unsigned_abs() < LARGE_SKEW {
                tracing::warn!(
                    ahead_ms = skew,
                    "this host's clock differs from Valkey's: check the time service on both"
                );
            }
            health.clock_skew = skew;
            let may_evict = !matches!(&*reply.eviction_policy, "noeviction" | "");
            if may_evict && !health.may_evict {
                tracing::warn!(policy = reply.eviction_policy, "{MAY_EVICT}");
            }
            health.may_evict = may_evict;
            false
        });
    }

    /// Updates the health that operators see, and logs when this replica connects or disconnects.
    pub(super) fn report(&self, is_connected: bool, has_every_key: bool, gaps: Option<FleetGaps>) {
        self.health.send_if_modified(|health| {
            match (health.is_connected, is_connected) {
                (false, true) => tracing::info!(fleet = self.config.name, "connected to the fleet"),
                (true, false) => tracing::warn!(fleet = self.config.name, "the connection to the fleet is lost"),
                _ => {}
            }
            if is_connected {
                (health.error, health.unsupported, health.is_turned_away) = (None, None, false);
            }
            health.has_every_key = has_every_key;
            health.gaps = gaps.unwrap_or(health.gaps);
            std::mem::replace(&mut health.is_connected, is_connected) != is_connected
        });
    }
}
