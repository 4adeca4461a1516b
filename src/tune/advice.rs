//! Searches for settings that would have done better, and decides whether the log shows it well enough.

use std::ops::Range;
use std::time::Duration;

use itertools::Itertools;

use super::calls::RouteCalls;
use super::incidents;
use super::parallel::map_in_parallel;
use super::replay::{Replicas, replay};
use crate::policy::breaker::{Auto, Settings};
use crate::policy::replay::Cost;

/// The fewest successes and failures on which any advice is given.
pub const LEAST_CALLS: usize = 100;
/// The share of lost calls that settings must save to count as better. A smaller gain is more likely luck.
const LEAST_GAIN: f64 = 0.2;
/// The number of calls that settings must also save to count as better.
const LEAST_CALLS_SAVED: u64 = 10;
/// The fewest incidents on which a change is recommended. With fewer, some fixed cooldown always happens to end just as
/// an outage does.
const LEAST_INCIDENTS: u64 = 3;
const CANDIDATES_SHOWN: usize = 3;
/// How many replays are averaged, each with different jitter. Jitter moves one replay's cost by up to a cooldown's
/// worth of calls.
const SEEDS: u64 = 5;
/// The number of replayed calls beyond which a trial uses fewer seeds. A long log has enough incidents to even out the
/// jitter by itself.
const CALLS_A_TRIAL: u64 = 1_000_000;

/// A set of settings, and what they cost when the log was replayed under them.
#[derive(Clone)]
pub struct Trial {
    pub settings: Settings,
    pub cost: Cost,
}

pub struct Advice {
    pub present: Trial,
    pub defaults: Trial,
    /// The most promising other settings that were tried, best first.
    pub candidates: Vec<Trial>,
    pub conclusion: Conclusion,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Conclusion {
    DefaultsAreAsGood,
    /// Other settings did better than the defaults, but that may be luck.
    TooFewIncidents,
    DefaultsAreBetter,
    PresentIsBest,
    CandidateIsBest,
}

impl Trial {
    /// Returns the calls lost under these settings: the doomed and the refused together.
    fn total(&self) -> u64 {
        self.cost.doomed + self.cost.refused
    }

    fn clearly_beats(&self, other: &Self) -> bool {
        let saved = other.total().saturating_sub(self.total());
        saved >= LEAST_CALLS_SAVED && saved as f64 >= LEAST_GAIN * other.total() as f64
    }

    /// Returns whether these settings refuse no more good calls than `other`. Refusals matter most: a doomed call fails
    /// whatever the breaker does, but a refused one is a payment that the breaker lost.
    fn refuses_no_more_than(&self, other: &Self) -> bool {
        self.cost.refused <= other.cost.refused
    }
}

impl Advice {
    /// Works out the advice for one route, or returns `None` if it has too few calls. `log_length` is the number of
    /// calls on all routes.
    pub fn on(calls: &RouteCalls, replicas: Replicas, present: &Settings, log_length: u64) -> Option<Self> {
        if calls.all.iter().filter(|call| call.is_evidence()).count() < LEAST_CALLS {
            return None;
        }
        let length = calls.all.len();
        let seeds = (CALLS_A_TRIAL / log_length).clamp(1, SEEDS);
        let trials_on = |part: Range<usize>, all: Vec<Settings>| -> Vec<Trial> {
            let runs: Vec<_> = all.iter().cartesian_product(0..seeds).collect();
            let costs =
                map_in_parallel(&runs, |&(settings, seed)| replay(calls, part.clone(), replicas, settings, seed));
            let means =
                costs.chunks(seeds as usize).map(|costs| Cost::combined(costs, |sum| (sum + seeds / 2) / seeds));
            all.into_iter().zip(means).map(|(settings, cost)| Trial { settings, cost }).collect()
        };
        let trials = |all| trials_on(0..length, all);
        let trial = |settings| trials(vec![settings]).remove(0);
        let &Settings { mode, failure_statuses, wait_on_silence, shared, .. } = present;
        let defaults = trial(Settings { mode, failure_statuses, wait_on_silence, shared, ..Settings::default() });
        let present = if *present == defaults.settings { defaults.clone() } else { trial(present.clone()) };
        let candidates = if defaults.total() >= LEAST_CALLS_SAVED { search(&defaults, trials) } else { Vec::new() };

        // An opening outside any incident is a false alarm, which is evidence about the settings too.
        let enough_incidents = defaults.cost.openings.max(incidents::find(&calls.all).len() as u64) >= LEAST_INCIDENTS;
        let wins_both_halves = |trial: &Trial| {
            [0..length / 2, length / 2..length].into_iter().all(|half| {
                let both = trials_on(half, vec![trial.settings.clone(), defaults.settings.clone()]);
                both[0].total() < both[1].total()
            })
        };
        let looks_better = |trial: &Trial| trial.clearly_beats(&defaults) && trial.refuses_no_more_than(&defaults);
        let beats_defaults = |trial: &Trial| looks_better(trial) && enough_incidents && wins_both_halves(trial);
        let conclusion = match candidates.first().filter(|best| beats_defaults(best)) {
            Some(best) if !beats_defaults(&present) || best.clearly_beats(&present) => Conclusion::CandidateIsBest,
            _ if beats_defaults(&present) => Conclusion::PresentIsBest,
            _ if defaults.clearly_beats(&present) => Conclusion::DefaultsAreBetter,
            _ if candidates.iter().chain([&present]).any(looks_better) => Conclusion::TooFewIncidents,
            _ => Conclusion::DefaultsAreAsGood,
        };
        Some(Self { present, defaults, candidates, conclusion })
    }

    pub fn recommended(&self) -> &Settings {
        match (self.conclusion, self.candidates.first()) {
            (Conclusion::CandidateIsBest, Some(best)) => &best.settings,
            (Conclusion::PresentIsBest, _) => &self.present.settings,
            _ => &self.defaults.settings,
        }
    }
}

/// Returns the best few candidates. It tries each setting's alternatives in turn, and keeps a change only if that saves
/// more than a twentieth of the lost calls.
fn search(defaults: &Trial, trials: impl Fn(Vec<Settings>) -> Vec<Trial>) -> Vec<Trial> {
    let exactly = |millis| Auto::Exactly(Duration::from_millis(millis));
    let alternatives: [&dyn Fn(Settings) -> Vec<Settings>; 5] = [
        &|base| {
            [3, 5, 10, 20].map(|count| Settings { consecutive_failures: Auto::Exactly(count), ..base.clone() }).into()
        },
        &|base| [250, 500, 1000, 2000, 5000, 15_000].map(|millis| base.clone().with_cooldown(exactly(millis))).into(),
        &|base| {
            let limits = [500, 1000, 2000, 5000, 15_000].map(|millis| Some(exactly(millis)));
            limits.into_iter().chain([None]).map(|slow_call| Settings { slow_call, ..base.clone() }).collect()
        },
        &|base| [Some(0.5), Some(0.65), None].map(|failure_rate| Settings { failure_rate, ..base.clone() }).into(),
        &|base| [1, 3].map(|successes_to_close| Settings { successes_to_close, ..base.clone() }).into(),
    ];
    let rank = |trial: &Trial| (!trial.refuses_no_more_than(defaults), trial.total());
    let mut best = defaults.clone();
    let mut tried = Vec::new();
    for alternatives in alternatives {
        let round = trials(alternatives(best.settings.clone())).into_iter();
        // A candidate that merely ties with the settings it came from would suggest a change that does nothing.
        let better: Vec<Trial> = round.filter(|trial| trial.total() * 20 < best.total() * 19).collect();
        let acceptable = better.iter().filter(|trial| trial.refuses_no_more_than(defaults));
        best = acceptable.min_by_key(|trial| trial.total()).cloned().unwrap_or(best);
        tried.extend(better);
    }
    tried.sort_by_key(rank);
    tried.truncate(CANDIDATES_SHOWN);
    tried
}
