//! The usual windowed breaker of libraries: 50% of the last 100 calls opens it for 60 s, and 10 probes decide.

use std::collections::VecDeque;
use std::time::Duration;

use breakerd::policy::Moment;
use breakerd::policy::health::CallOutcome;
use breakerd::policy::replay::Judge;

const WINDOW: usize = 100;
const PROBES: usize = 10;
const COOLDOWN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Windowed {
    /// `None` while closed. Once it has passed, the circuit is half open.
    open_until: Option<Moment>,
    probes_sent: usize,
    failed: VecDeque<bool>,
    generation: u64,
    openings: u64,
}

impl Judge for Windowed {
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
