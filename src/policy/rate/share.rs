//! One replica's share of a fleet's limit. All work it out from the same published demands, so the shares add up.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::policy::Moment;
use crate::policy::gossip::{EXPIRES, Heard, REPEAT};

/// This much of the limit is always split evenly, so that no replica is cut off with nothing.
const RESERVE: f64 = 0.03;
/// Demand is averaged over the time of this many attempts at an even share, and half a second at least.
const AVERAGED: (f64, f64) = (4.0, 0.5);
/// A smaller change waits for the next repeat.
const NEWS: f64 = 0.25;

/// Attempts a second that a replica is asked for, refused ones included.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Demand(f32);

#[derive(Debug)]
pub struct Share {
    fraction: f64,
    replicas: f64,
    attempts: u32,
    counted_since: Option<Moment>,
    demand: f64,
    published: (f64, Moment),
    /// By replica, with when each expires.
    others: BTreeMap<u64, (f64, Moment)>,
}

impl Default for Share {
    fn default() -> Self {
        let (published, others) = ((0.0, Moment::ZERO), BTreeMap::new());
        Self { fraction: 1.0, replicas: 1.0, attempts: 0, counted_since: None, demand: 0.0, published, others }
    }
}

impl Share {
    pub fn fraction(&self) -> f64 {
        self.fraction
    }

    pub fn count_attempt(&mut self) {
        self.attempts = self.attempts.saturating_add(1);
    }

    pub fn report(&mut self, limit: f64, now: Moment) -> Option<Demand> {
        let (attempts, even) = (f64::from(std::mem::take(&mut self.attempts)), limit / self.replicas);
        let elapsed = now.saturating_sub(self.counted_since.replace(now)?).as_secs_f64().max(0.001);
        let weight = 1.0 - (-elapsed / (AVERAGED.0 / even).max(AVERAGED.1)).exp();
        self.demand += (attempts / elapsed - self.demand) * weight;
        // Far below the limit, an even split of what is spare serves everybody, and nothing need be said.
        let least = if self.others() > limit / 2.0 { even * RESERVE } else { even / 2.0 };
        let demand = if self.demand > least { self.demand } else { 0.0 };
        let (published, at) = self.published;
        let is_due = (demand - published).abs() > published * NEWS || demand > 0.0 && now >= at + REPEAT;
        is_due.then(|| {
            self.published = (demand, now);
            Demand(demand as f32)
        })
    }

    pub fn hear(&mut self, demands: &[Heard<Demand>], replicas: usize, limit: f64, now: Moment) {
        for Heard { replica, age, value: Demand(demand) } in demands.iter().filter(|heard| heard.value.0.is_finite()) {
            self.others.insert(*replica, (f64::from(demand.max(0.0)), now + EXPIRES.saturating_sub(*age)));
        }
        self.others.retain(|_, &mut (demand, expires)| demand > 0.0 && now < expires);
        self.replicas = replicas.max(self.others.len() + 1) as f64;
        let (own, _) = self.published;
        let all = own + self.others();
        let by_demand = (all / limit).min(1.0 - RESERVE);
        let own_part = if own > 0.0 { by_demand * own / all } else { 0.0 };
        self.fraction = if self.replicas > 1.0 { own_part + (1.0 - by_demand) / self.replicas } else { 1.0 };
    }

    fn others(&self) -> f64 {
        self.others.values().map(|(demand, _)| demand).sum()
    }
}
