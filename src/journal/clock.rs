//! The journal's two clocks. Neither lets a step of the wall clock, or a difference between two hosts, change an outcome.
//!
//! - The *steady* clock times how long keys are kept. It counts only time that it can measure, so it never steps. It
//!   carries on from the folder after a restart, and stands still while the machine is down.
//! - The *shared* clock gives ids and holds their times. It is Valkey's clock in a fleet, and otherwise the wall clock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use crate::clock::{unix_millis, unix_time, uptime};

/// The shared clock is corrected once it is this far from Valkey's, so that a reply's delay doesn't make it jitter.
const TOLERANCE: Duration = Duration::from_millis(100);

pub struct JournalClock {
    /// The steady clock read this many milliseconds when the process started.
    steady_origin: AtomicU64,
    /// Valkey's clock read this many microseconds when the process started. It is zero until Valkey has answered.
    fleet_origin: AtomicU64,
}

/// Both clocks at one instant, in milliseconds.
#[derive(Clone, Copy)]
pub struct Now {
    pub steady: u64,
    pub shared: u64,
}

/// What the folder's status says of the steady clock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SavedClock {
    time: u64,
    /// The clock read this when the machine booted.
    at_boot: u64,
}

impl Default for JournalClock {
    fn default() -> Self {
        Self { steady_origin: unix_millis().saturating_sub(uptime_millis()).into(), fleet_origin: 0.into() }
    }
}

impl JournalClock {
    pub fn steady(&self) -> u64 {
        self.steady_at(uptime())
    }

    /// Returns the steady time at an uptime that a call has already read, which saves reading the clock again.
    pub fn steady_at(&self, uptime: Duration) -> u64 {
        self.steady_origin.load(Relaxed) + uptime.as_millis() as u64
    }

    /// Returns the shared clock's time since the Unix epoch.
    pub fn shared(&self) -> Duration {
        match self.fleet_origin.load(Relaxed) {
            0 => unix_time(),
            origin => Duration::from_micros(origin) + uptime(),
        }
    }

    pub fn now(&self) -> Now {
        Now { steady: self.steady(), shared: self.shared().as_millis() as u64 }
    }

    pub fn save(&self) -> SavedClock {
        let time = self.steady();
        SavedClock { time, at_boot: time.saturating_sub(since_boot()) }
    }

    /// Carries on from an earlier run. Only within one boot can the time since then be measured.
    pub fn resume(&self, saved: SavedClock, is_same_boot: bool) {
        let measured = if is_same_boot { saved.at_boot.saturating_add(since_boot()) } else { 0 };
        self.steady_origin.store(measured.max(saved.time).saturating_sub(uptime_millis()), Relaxed);
    }

    /// Moves the steady clock on to `time` if it is behind.
    pub fn advance_to(&self, time: u64) {
        self.steady_origin.fetch_max(time.saturating_sub(uptime_millis()), Relaxed);
    }

    pub fn follows_fleet(&self) -> bool {
        self.fleet_origin.load(Relaxed) > 0
    }

    /// Takes in Valkey's time from a reply that took `round_trip`. Returns how far the wall clock is ahead of Valkey's,
    /// in milliseconds.
    pub fn follow_fleet(&self, valkey_millis: u64, round_trip: Duration) -> i64 {
        let earliest = Duration::from_millis(valkey_millis);
        let correct = |time: Duration| time.clamp(earliest, earliest + round_trip);
        let (shared, wall) = (self.shared(), unix_time());
        let is_wrong = shared.abs_diff(correct(shared)) > TOLERANCE;
        if is_wrong || !self.follows_fleet() {
            let time = if is_wrong { correct(shared) } else { shared };
            self.fleet_origin.store(time.saturating_sub(uptime()).as_micros() as u64, Relaxed);
        }
        wall.as_millis() as i64 - correct(wall).as_millis() as i64
    }

    pub fn leave_fleet(&self) {
        self.fleet_origin.store(0, Relaxed);
    }

    /// Returns the `lead` for a write that comes from another replica. Its doubt then expires only once both Valkey's
    /// clock and this host's say so.
    pub fn lead_for_others(&self) -> i64 {
        let Now { steady, shared } = self.now();
        shared.min(unix_millis()) as i64 - steady as i64
    }
}

impl Now {
    /// Returns the greatest age of a time on the shared clock, which was then `lead` ahead of the steady one. The two
    /// clocks give different ages if the shared one has stepped since, or the machine was down.
    pub fn greatest_age(self, time: u64, lead: i64) -> Duration {
        Duration::from_millis(self.shared.max(self.steady.saturating_add_signed(lead)).saturating_sub(time))
    }

    /// Returns the least age in milliseconds, which is negative for a time that has yet to come.
    pub fn least_age(self, time: u64, lead: i64) -> i64 {
        (self.shared.min(self.steady.saturating_add_signed(lead)) as i64).saturating_sub_unsigned(time)
    }

    /// Converts a time on the steady clock to one that people can read.
    pub fn to_shared(self, steady: u64) -> u64 {
        self.shared.saturating_add(steady).saturating_sub(self.steady)
    }
}

fn uptime_millis() -> u64 {
    uptime().as_millis() as u64
}

fn since_boot() -> u64 {
    ClockId::CLOCK_MONOTONIC.now().map_or(0, |time| Duration::from(time).as_millis() as u64)
}
