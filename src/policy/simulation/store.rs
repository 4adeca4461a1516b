//! The fleet's store, behind a link that is late and loses messages.

use std::time::Duration;

use crate::policy::Moment;
use crate::policy::gossip::Heard;

#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// An answer takes up to this long, and its values then seem that much younger than they are.
    pub delay: Duration,
    /// The share of exchanges that are lost, half on the way there and half on the way back.
    pub loss: f64,
    pub gone_from: Option<Moment>,
}

impl Default for Link {
    fn default() -> Self {
        Self { delay: Duration::from_millis(5), loss: 0.0, gone_from: None }
    }
}

pub struct Store<T> {
    link: Link,
    /// Each replica's value, with its number among all that were published, and when.
    values: Vec<Option<(u64, Moment, T)>>,
    /// The latest number that each replica has been sent.
    read: Vec<u64>,
    dice: fastrand::Rng,
    pub exchanges: u64,
    pub published: u64,
}

impl<T: Copy> Store<T> {
    pub fn new(link: Link, replicas: usize, seed: u64) -> Self {
        let dice = fastrand::Rng::with_seed(seed.rotate_left(17));
        Self { link, values: vec![None; replicas], read: vec![0; replicas], dice, exchanges: 0, published: 0 }
    }

    /// Gives the others' new values, and how long they take to arrive.
    pub fn exchange(&mut self, replica: usize, value: Option<T>, now: Moment) -> Option<(Duration, Vec<Heard<T>>)> {
        let luck = self.dice.f64();
        if luck < self.link.loss / 2.0 || self.link.gone_from.is_some_and(|gone| now >= gone) {
            return None;
        }
        self.exchanges += 1;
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
        (luck >= self.link.loss).then(|| (self.link.delay.mul_f64(self.dice.f64()), new.collect()))
    }
}
