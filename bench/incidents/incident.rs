//! Generates random traffic that runs into an incident at the gateway, for judging breakers in tests and benchmarks.

use std::f64::consts::TAU;
use std::time::Duration;

use fastrand::Rng;

use breakerd::policy::health::CallOutcome;
use breakerd::policy::replay::Fate;
use breakerd::policy::simulation::{Arrival, Setup, Simulated, simulate};

/// A route's traffic while nothing is wrong. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Usual {
    /// The mean number of calls a second. They arrive at random.
    pub rate: f64,
    /// The median latency of a success. A failure takes a fifth as long.
    pub latency: f64,
    /// The σ of the latency's log-normal distribution.
    pub spread: f64,
    /// The share of calls that fail.
    pub errors: f64,
    /// The share of successes that take a hundred times as long.
    pub slow_share: f64,
    pub timeout: f64,
}

impl Default for Usual {
    fn default() -> Self {
        Self { rate: 100.0, latency: 0.05, spread: 0.4, errors: 0.0, slow_share: 0.0, timeout: 30.0 }
    }
}

/// What goes wrong at the gateway during an incident.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    None,
    /// This share of calls fails.
    Failing(f64),
    /// Every call waits until its timeout.
    Hanging,
    /// The gateway responds to nothing until the incident ends, and then to everything.
    Paused,
    /// The gateway is down and up by turns, for this many seconds each.
    Flapping(f64),
    /// Nothing more fails, but the median latency becomes this many seconds.
    Slower(f64),
}

/// A gateway that is healthy for `before` seconds, in trouble for `lasts` seconds, and healthy for `after` seconds.
#[derive(Clone, Copy, Debug)]
pub struct Incident {
    pub usual: Usual,
    pub trouble: Trouble,
    pub before: f64,
    pub lasts: f64,
    pub after: f64,
}

impl Incident {
    /// Returns the calls in order of time, each with how it would end if it were sent at once.
    pub fn calls(self, seed: u64) -> impl Iterator<Item = Fate> {
        let (mut rng, mut at) = (Rng::with_seed(seed), 0.0);
        std::iter::from_fn(move || {
            at += -(1.0 - rng.f64()).ln() / self.usual.rate;
            (at < self.before + self.lasts + self.after).then(|| self.fate(at, &mut rng))
        })
    }

    /// Returns an incident with the timings that `bench/run drill` uses over real sockets.
    pub fn drill(usual: Usual, trouble: Trouble, lasts: f64) -> Self {
        let usual = Usual { timeout: 10.0, ..usual };
        Self { usual, trouble, before: (16.0 * usual.latency).max(4.0), lasts, after: 8.0 }
    }

    /// Simulates the incident, sending each call to a random replica. A call that waits meets the gateway as it is when
    /// the call is finally sent.
    pub fn play(self, setup: &Setup) -> Simulated {
        let mut balancer = Rng::with_seed(!setup.seed);
        let mut rng = Rng::with_seed(setup.seed << 32);
        let arrivals = self.calls(setup.seed).map(|fate| Arrival::new(fate, balancer.usize(..setup.replicas.max(1))));
        let setup = Setup { timeout: Duration::from_secs_f64(self.usual.timeout), ..setup.clone() };
        simulate(&setup, arrivals, |_, sent| self.fate(sent.as_secs_f64(), &mut rng))
    }

    /// Draws the latency and the outcome of a call that reaches the gateway at second `at`.
    pub fn fate(&self, at: f64, rng: &mut Rng) -> Fate {
        let (usual, age) = (self.usual, at - self.before);
        let trouble = if (0.0..self.lasts).contains(&age) { self.trouble } else { Trouble::None };
        let (errors, latency) = match trouble {
            Trouble::Failing(share) => (share.max(usual.errors), usual.latency),
            Trouble::Flapping(turn) if age % (2.0 * turn) < turn => (1.0, usual.latency),
            Trouble::Hanging => (0.0, f64::INFINITY),
            Trouble::Slower(latency) => (usual.errors, latency),
            Trouble::None | Trouble::Paused | Trouble::Flapping(_) => (usual.errors, usual.latency),
        };
        let (fails, is_slow) = (rng.f64() < errors, rng.f64() < usual.slow_share);
        let success_factor = if is_slow { 100.0 } else { 1.0 };
        let factor = if fails { 0.2 } else { success_factor };
        let pause = if trouble == Trouble::Paused { self.lasts - age } else { 0.0 };
        let takes = pause + latency * factor * (usual.spread * normal(rng)).exp();
        Fate {
            at: Duration::from_secs_f64(at),
            takes: Duration::from_secs_f64(takes.min(usual.timeout)),
            outcome: if fails || takes >= usual.timeout { CallOutcome::Failure } else { CallOutcome::Success },
            guessed: false,
        }
    }
}

/// Draws from the standard normal distribution, by the Box-Muller transform.
fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
}
