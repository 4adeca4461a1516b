//! The windowed breaker that libraries usually offer, for comparison. It opens for 60 s when half of the last 100 calls
//! have failed, and then 10 probes decide whether it closes.

use std::collections::VecDeque;
use std::time::Duration;

use crate::any_breaker::AnyBreaker;
use breakerd::policy::Moment;
use breakerd::policy::health::CallOutcome;

const WINDOW: usize = 100;
const PROBES: usize = 10;
const COOLDOWN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Windowed {
    /// When the cooldown ends and the circuit becomes half open. This is `None` while the circuit is closed.
    open_until: Option<Moment>,
    probes_sent: usize,
    failed: VecDeque<bool>,
    /// A count of the changes of state. A call's permit is this number, so that stale results can be ignored.
    generation: u64,
    openings: u64,
}

impl AnyBreaker for Windowed {
    type CircuitPermit = u64;

    fn admit(&mut self, now: Moment) -> Option<u64> {
        match self.open_until {
            Some(until) if now < until || self.probes_sent == PROBES => return None,
            Some(_) => self.probes_sent += 1,
            None => {}
        }
        Some(self.generation)
    }

    fn finish(&mut self, generation: u64, outcome: CallOutcome, now: Moment) {
        if generation != self.generation {
            return;
        }
        let (was_closed, needed) = (self.open_until.is_none(), self.open_until.map_or(WINDOW, |_| PROBES));
        self.failed.push_front(outcome == CallOutcome::Failure);
        self.failed.truncate(needed);
        let opens = self.failed.iter().filter(|&&failed| failed).count() * 2 >= needed;
        if self.failed.len() == needed && (opens || !was_closed) {
            let openings = self.openings + u64::from(was_closed);
            *self = Self {
                open_until: opens.then_some(now + COOLDOWN),
                generation: generation + 1,
                openings,
                ..Self::default()
            };
        }
    }

    fn take_openings(&mut self) -> u64 {
        std::mem::take(&mut self.openings)
    }
}
