//! Searches for settings that would have done better, and decides whether the log shows it well enough.

use std::time::Duration;

use super::log::Calls;
use crate::policy::breaker::{Auto, Breaker, Mode, Settings};
use crate::policy::outcome::Outcome;
use crate::policy::replay::{Cost, replay};

pub const LEAST_CALLS: usize = 100;
/// A smaller gain is more likely this log's luck than a better setting.
const LEAST_GAIN: f64 = 0.2;
const LEAST_CALLS_SAVED: u64 = 10;
const CANDIDATES_SHOWN: usize = 3;
/// Each is replayed with its own jitter, which moves a single replay's cost by up to a cooldown's calls.
const SEEDS: u64 = 5;
/// The calls that one trial may replay. A long log has enough incidents to even out the jitter with fewer seeds.
const CALLS_A_TRIAL: u64 = 1_000_000;

#[derive(Clone)]
pub struct Trial {
    pub settings: Settings,
    pub cost: Cost,
}

pub struct Advice {
    pub present: Trial,
    pub defaults: Trial,
    /// The best first.
    pub candidates: Vec<Trial>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    DefaultsAreAsGood,
    DefaultsAreBetter,
    PresentIsBest,
    CandidateIsBest,
}

impl Trial {
    fn total(&self) -> u64 {
        self.cost.doomed + self.cost.refused
    }

    fn clearly_beats(&self, other: &Self) -> bool {
        let saved = other.total().saturating_sub(self.total());
        saved >= LEAST_CALLS_SAVED && saved as f64 >= LEAST_GAIN * other.total() as f64
    }

    /// A doomed call fails whatever the breaker does, but a refused one is a payment that the breaker lost.
    fn spares_payments_like(&self, other: &Self) -> bool {
        self.cost.refused <= other.cost.refused
    }
}

impl Advice {
    /// `None` where there are too few calls to tell. `log_length` is the number of calls on all routes.
    pub fn on(calls: &Calls, present: &Settings, log_length: u64) -> Option<Self> {
        if calls.all().iter().filter(|call| call.is_evidence()).count() < LEAST_CALLS {
            return None;
        }
        let seeds = (CALLS_A_TRIAL / log_length).clamp(1, SEEDS);
        let trial = |settings: Settings| Trial { cost: mean_cost(calls, &settings, seeds), settings };
        let defaults =
            trial(Settings { mode: present.mode, failure_statuses: present.failure_statuses, ..Settings::default() });
        let present = if *present == defaults.settings { defaults.clone() } else { trial(present.clone()) };
        let has_failures = calls.all().iter().any(|call| call.outcome == Outcome::Failure);
        let candidates = if has_failures { search(&defaults, trial) } else { Vec::new() };

        let beats_defaults = |trial: &Trial| trial.clearly_beats(&defaults) && trial.spares_payments_like(&defaults);
        let verdict = match candidates.first().filter(|best| beats_defaults(best)) {
            Some(best) if !beats_defaults(&present) || best.clearly_beats(&present) => Verdict::CandidateIsBest,
            _ if beats_defaults(&present) => Verdict::PresentIsBest,
            _ if defaults.clearly_beats(&present) => Verdict::DefaultsAreBetter,
            _ => Verdict::DefaultsAreAsGood,
        };
        Some(Self { present, defaults, candidates, verdict })
    }

    pub fn recommended(&self) -> &Settings {
        match (self.verdict, self.candidates.first()) {
            (Verdict::CandidateIsBest, Some(best)) => &best.settings,
            (Verdict::PresentIsBest, _) => &self.present.settings,
            _ => &self.defaults.settings,
        }
    }
}

fn mean_cost(calls: &Calls, settings: &Settings, seeds: u64) -> Cost {
    let mut sum = Cost::default();
    for seed in 0..seeds {
        sum += replay(Breaker::new(Settings { mode: Mode::Enforce, ..settings.clone() }, seed), calls.fates());
    }
    let mean = |sum: u64| (sum + seeds / 2) / seeds;
    Cost {
        doomed: mean(sum.doomed),
        refused: mean(sum.refused),
        guessed_doomed: mean(sum.guessed_doomed),
        guessed_refused: mean(sum.guessed_refused),
        openings: mean(sum.openings),
    }
}

/// Tries each setting's alternatives in turn, and keeps a change only if it helps by more than a twentieth.
fn search(defaults: &Trial, trial: impl Fn(Settings) -> Trial) -> Vec<Trial> {
    let exactly = |millis| Auto::Exactly(Duration::from_millis(millis));
    let alternatives: [&dyn Fn(Settings) -> Vec<Settings>; 5] = [
        &|base| {
            [3, 5, 10, 20].map(|count| Settings { consecutive_failures: Auto::Exactly(count), ..base.clone() }).into()
        },
        &|base| [250, 500, 1000, 2000, 5000, 15_000].map(|millis| base.clone().with_cooldown(exactly(millis))).into(),
        &|base| {
            [500, 1000, 2000, 5000].map(|millis| Settings { slow_call: Some(exactly(millis)), ..base.clone() }).into()
        },
        &|base| [Some(0.5), Some(0.65), None].map(|failure_rate| Settings { failure_rate, ..base.clone() }).into(),
        &|base| [1, 3].map(|successes_to_close| Settings { successes_to_close, ..base.clone() }).into(),
    ];
    let rank = |trial: &Trial| (!trial.spares_payments_like(defaults), trial.total());
    let (mut best, mut tried) = (defaults.clone(), Vec::new());
    for alternatives in alternatives {
        let round: Vec<Trial> = alternatives(best.settings.clone()).into_iter().map(&trial).collect();
        let helps = |trial: &&Trial| trial.spares_payments_like(defaults) && trial.total() * 20 < best.total() * 19;
        // One that only ties with what it came from would show a change that does nothing.
        tried.extend(round.iter().filter(|trial| trial.total() * 20 < best.total() * 19).cloned());
        best = round.iter().filter(helps).min_by_key(|trial| trial.total()).unwrap_or(&best).clone();
    }
    tried.sort_by_key(rank);
    tried.truncate(CANDIDATES_SHOWN);
    tried
}
