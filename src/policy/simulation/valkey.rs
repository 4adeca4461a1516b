//! A model of the Valkey server that replicas gossip through, behind a network that delays and loses messages.

use std::time::Duration;

use smart_default::SmartDefault;

use crate::policy::Moment;
use crate::policy::gossip::Heard;

/// The quality of the network between the replicas and Valkey.
#[derive(Clone, Copy, Debug, SmartDefault)]
pub struct Network {
    /// The longest that a response from Valkey takes. Its values then seem younger than they are by that delay.
    #[default(Duration::from_millis(5))]
    pub delay: Duration,
    /// The share of gossip rounds that are lost, half on the way to Valkey and half on the way back.
    pub loss: f64,
    /// The time from which Valkey can't be reached at all.
    pub gone_from: Option<Moment>,
}

pub struct FakeValkey<T> {
    network: Network,
    /// Each replica's latest value, with its sequence number and when it was published.
    values: Vec<Option<(u64, Moment, T)>>,
    /// For each replica, the highest sequence number that Valkey has sent it.
    read: Vec<u64>,
    rng: fastrand::Rng,
    pub rounds: u64,
    pub published: u64,
}

impl<T: Copy> FakeValkey<T> {
    pub fn new(network: Network, replicas: usize, seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed.rotate_left(17));
        Self { network, values: vec![None; replicas], read: vec![0; replicas], rng, rounds: 0, published: 0 }
    }

    /// Publishes the replica's `value`, if any. Returns the response's delay and the other replicas' new values, or
    /// `None` if the round is lost.
    pub fn exchange(&mut self, replica: usize, value: Option<T>, now: Moment) -> Option<(Duration, Vec<Heard<T>>)> {
        let roll = self.rng.f64();
        if roll < self.network.loss / 2.0 || self.network.gone_from.is_some_and(|gone| now >= gone) {
            return None;
        }
        self.rounds += 1;
        if let Some(value) = value {
            self.published += 1;
            self.values[replica] = Some((self.published, now, value));
        }
        let read = std::mem::replace(&mut self.read[replica], self.published);
        let values = if read < self.published { &self.values[..] } else { &[] };
        let new = values.iter().enumerate().filter_map(|(other, value)| {
            let (_, at, value) = value.filter(|&(number, ..)| number > read && other != replica)?;
            Some(Heard { replica: other as u64, age: now - at, value })
        });
        (roll >= self.network.loss).then(|| (self.network.delay.mul_f64(self.rng.f64()), new.collect()))
    }
}
