//! Works out one replica's share of a rate limit that the whole fleet must keep to. Every replica uses the same
//! published demands, so the shares add up to the limit.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::policy::Moment;
use crate::policy::gossip::{EXPIRES, Heard, REPEAT};

/// The part of the limit that is always split evenly, so that every replica can make some attempts.
const RESERVE: f64 = 0.03;
/// Demand is averaged over the time in which an even share of the limit allows this many attempts.
const AVERAGED_ATTEMPTS: f64 = 4.0;
/// The shortest time over which demand is averaged, in seconds.
const AVERAGED_SECONDS: f64 = 0.5;
/// Demand is published at once if it changes by more than this share. A smaller change waits for the next repeat.
const NEWS: f64 = 0.25;

/// The attempts a second that a replica is asked to make, including those that it refuses.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Demand(f32);

#[derive(Debug, Default)]
pub struct FleetShare {
    /// This replica's share of the limit, from 0 to 1.
    pub fraction: f64,
    replicas: f64,
    /// The attempts asked for since the last gossip round, which was at `counted_since`.
    pub attempts: u32,
    counted_since: Option<Moment>,
    /// The moving average of this replica's demand, in attempts a second.
    demand: f64,
    /// The demand that was last published, and when.
    published: (f64, Moment),
    /// The other replicas' demands by replica id, with when each expires.
    others: BTreeMap<u64, (f64, Moment)>,
}

impl FleetShare {
    /// Returns the share of a replica that is alone, which is the whole limit.
    pub fn whole() -> Self {
        Self { fraction: 1.0, replicas: 1.0, ..Self::default() }
    }

    /// Updates the average demand, and returns it if it should be published. `limit` is in attempts a second.
    pub fn report(&mut self, limit: f64, now: Moment) -> Option<Demand> {
        let attempts = f64::from(std::mem::take(&mut self.attempts));
        let even = limit / self.replicas;
        let elapsed = now.saturating_sub(self.counted_since.replace(now)?).as_secs_f64().max(0.001);
        let weight = 1.0 - (-elapsed / (AVERAGED_ATTEMPTS / even).max(AVERAGED_SECONDS)).exp();
        self.demand += (attempts / elapsed - self.demand) * weight;
        // A small demand counts as zero and isn't published, since an even split of the unused limit covers it.
        let least = if self.others() > limit / 2.0 { even * RESERVE } else { even / 2.0 };
        let demand = if self.demand > least { self.demand } else { 0.0 };
        let (published, at) = self.published;
        let is_due = (demand - published).abs() > published * NEWS || demand > 0.0 && now >= at + REPEAT;
        is_due.then(|| {
            self.published = (demand, now);
            Demand(demand as f32)
        })
    }

    /// Stores the others' demands and recomputes the share. Each replica gets its demand, scaled down if they add up to
    /// more than the limit, and the rest of the limit is split evenly.
    pub fn receive_gossip(&mut self, demands: &[Heard<Demand>], replicas: usize, limit: f64, now: Moment) {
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

    /// Returns the sum of the other replicas' demands.
    fn others(&self) -> f64 {
        self.others.values().map(|(demand, _)| demand).sum()
    }
}
