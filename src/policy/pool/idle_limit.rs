//! Learns for how long a connection may be idle and still take a request.
//!
//! Two things end idle connections. A gateway closes them, which we can see without risking a call. A NAT or a
//! firewall may drop them silently, which only a lost call reveals.

use std::time::Duration;

use crate::policy::Moment;

/// Every gateway and every NAT is assumed to keep an idle connection for this long.
pub const ASSUMED: Duration = Duration::from_millis(750);
/// A close that comes sooner than this is not an idle limit. The gateway is probably restarting.
const SHORTEST_LIMIT: Duration = Duration::from_millis(300);
/// A limit that has been seen twice stands for this long, even if another of the gateway's servers waits longer.
const REPEATED_LIMIT_STANDS: Duration = Duration::from_secs(600);
/// Without scouts, a limit stands for this long. It may come from a restart, and nothing else would ever raise it.
const UNTESTED_LIMIT_STANDS: Duration = Duration::from_secs(3600);
/// A limit that was learned from one lost call stands only briefly, because a slow payment looks just the same. If
/// another call is lost in that way within a day, the limit stands for a day.
const SILENT_LIMIT_STANDS: Duration = Duration::from_secs(600);
const DAY: Duration = Duration::from_secs(86_400);

/// An idle time that no connection may pass, until the ceiling expires.
#[derive(Clone, Copy, Debug, Default)]
struct Ceiling {
    idle: Duration,
    expires: Moment,
}

impl Ceiling {
    fn apply(self, idle: Duration, now: Moment) -> Duration {
        if now < self.expires { idle.min(self.idle) } else { idle }
    }
}

/// What is known of when a gateway closes one kind of idle connection: those that have carried a request, or those
/// that have not. `margin` is always the time that a request may need to reach the gateway, with some to spare.
#[derive(Clone, Copy, Debug, Default)]
pub struct CloseLimit {
    /// By the latest evidence, a connection that has been idle for this long is safe to use.
    safe: Option<Duration>,
    /// The latest close came at this idle time, and at this moment.
    latest_close: Option<(Duration, Moment)>,
    repeated: Ceiling,
}

impl CloseLimit {
    /// Returns the idle time that is trusted. Without scouts nothing can be proved safe, so any is trusted unless the
    /// gateway has closed a connection lately.
    pub fn safe(&self, has_scouts: bool, now: Moment) -> Duration {
        let has_closed_lately = self.latest_close.is_some_and(|(_, at)| now < at + UNTESTED_LIMIT_STANDS);
        if has_scouts || has_closed_lately { self.safe.unwrap_or(ASSUMED) } else { Duration::MAX }
    }

    /// Lowers `idle` to a limit that the gateway has shown more than once.
    pub fn cap(&self, idle: Duration, now: Moment) -> Duration {
        self.repeated.apply(idle, now)
    }

    pub fn note_close(&mut self, idle: Duration, margin: Duration, now: Moment) {
        if idle < SHORTEST_LIMIT {
            return;
        }
        let safe = idle.saturating_sub(margin.max(idle / 8)).max(idle / 2);
        self.safe = Some(safe);
        // A restart closes many connections at once, so only closes at different moments confirm each other.
        let confirms = |(earlier_idle, earlier): (Duration, Moment)| {
            idle > ASSUMED && idle.abs_diff(earlier_idle) <= idle / 16 && now >= earlier + ASSUMED
        };
        if self.latest_close.replace((idle, now)).is_some_and(confirms) {
            self.repeated = Ceiling { idle: self.cap(safe, now), expires: now + REPEATED_LIMIT_STANDS };
        }
    }

    /// Notes that a connection was still open after it had been idle for this long.
    pub fn note_survival(&mut self, idle: Duration, margin: Duration) {
        self.safe = Some(idle.saturating_sub(margin).max(self.safe.unwrap_or(ASSUMED)));
    }
}

/// What is known of connections that are dropped silently while they are idle.
///
/// A call that gets no response on a connection that had been idle for longer than any that worked may have met a NAT's
/// limit. The limit can be anywhere below that idle time, so we go back to the longest that has worked.
#[derive(Clone, Copy, Debug, Default)]
pub struct SilentLimit {
    evidence: Evidence,
    /// This is the evidence from before the calls that have been lost since the latest response.
    before_losses: Option<Evidence>,
    /// A call has been lost on a fresh connection since the latest response, so the gateway itself is failing.
    is_gateway_failing: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Evidence {
    /// A call has had a response on a connection that had been idle for this long.
    longest_working: Duration,
    ceiling: Ceiling,
}

impl SilentLimit {
    /// Lowers `idle` to the limit, if there is one.
    pub fn cap(&self, idle: Duration, now: Moment) -> Duration {
        self.evidence.ceiling.apply(idle, now)
    }

    pub fn note_response(&mut self, idle: Duration) {
        self.evidence.longest_working = self.evidence.longest_working.max(idle);
        self.before_losses = None;
        self.is_gateway_failing = false;
    }

    /// Notes a call that got no response. Returns the new limit, if this sets one.
    pub fn note_loss(&mut self, idle: Duration, now: Moment) -> Option<Duration> {
        if idle <= ASSUMED {
            self.is_gateway_failing = true;
            self.evidence = self.before_losses.take().unwrap_or(self.evidence);
        }
        if self.is_gateway_failing {
            return None;
        }
        self.before_losses.get_or_insert(self.evidence);
        let Evidence { longest_working, ceiling } = &mut self.evidence;
        if idle <= *longest_working {
            // The gateway is the likelier cause, but the network may have changed, so the next such loss counts.
            *longest_working = idle / 2;
            return None;
        }
        // Calls that were lost together are one event, so a limit that still stands is not confirmed.
        let is_confirmed = !ceiling.idle.is_zero() && (ceiling.expires..ceiling.expires + DAY).contains(&now);
        let expires = ceiling.expires.max(now + if is_confirmed { DAY } else { SILENT_LIMIT_STANDS });
        *ceiling = Ceiling { idle: ASSUMED.max(*longest_working), expires };
        Some(ceiling.idle)
    }
}
