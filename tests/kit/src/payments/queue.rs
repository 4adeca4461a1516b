//! Repeats orders as a service's SDK and message queue would: some at once, some late, and some never.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::routes::{KeyMemory, SHORT_LIFETIME};
use super::{Ending, Order};

/// The queue gives up on an order after this many calls.
const MOST_DELIVERIES: u8 = 4;

/// An order that is due to be sent.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub order: Order,
    /// This is how many calls the queue has made with the order's key so far.
    earlier: u8,
}

impl From<Order> for Delivery {
    fn from(order: Order) -> Self {
        Self { order, earlier: 0 }
    }
}

/// The deliveries that are waiting, by the time at which each is due.
#[derive(Default)]
pub struct Queue(BTreeMap<Instant, Delivery>);

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the oldest delivery that is due.
    pub fn take_due(&mut self) -> Option<Delivery> {
        self.0.first_entry().filter(|first| *first.key() <= Instant::now()).map(|first| first.remove())
    }

    /// Decides what follows a call that ended in this way: a repeat, another operation with the same key, or nothing.
    pub fn follow_up(&mut self, Delivery { order, earlier }: Delivery, ending: &Ending, dice: &mut Rng) {
        let earlier = earlier + 1;
        if !order.has_key() || earlier >= MOST_DELIVERIES {
            return;
        }
        let mut deliver = |order, delay| self.0.insert(Instant::now() + delay, Delivery { order, earlier });
        let (percent_at_once, percent_late) = match ending {
            // A queue sometimes redelivers a message that was handled.
            _ if ending.tells_the_result() => (2, 4),
            Ending::Error { code, .. } if code == "duplicate" => (0, 10),
            _ if ending.is_refusal() => (60, 10),
            // After a 202 or a redirect, most services wait for a webhook or a person.
            Ending::Relayed { response, .. } if !response.leaves_doubt() => (15, 10),
            _ if order.is_write() && dice.u32(..10) < 3 => {
                deliver(order.draw_variant(dice), Duration::ZERO);
                (0, 20)
            }
            _ if order.route.keys == KeyMemory::Forgets => (25, 70),
            _ => (65, 20),
        };
        let drawn = dice.u32(..100);
        if drawn < percent_at_once {
            deliver(order, Duration::ZERO);
        } else if drawn < percent_at_once + percent_late {
            // Most of these come after a forgetful gateway has forgotten the key, and some come just before.
            deliver(order, SHORT_LIFETIME.mul_f64(0.8 + 0.7 * dice.f64()));
        }
    }
}
