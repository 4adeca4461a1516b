//! What an operator does to the journal. Each acts here at once, and on the fleet as soon as it can be reached.

use std::time::Duration;

use super::Journal;
use crate::clock::unix_millis;
use crate::journal::store::{Event, Override};
use crate::journal::valkey::Confirmation;
use crate::key::Id;

const WRITE_WITHIN: Duration = Duration::from_secs(1);

/// How far a control has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// There is no fleet, or it wasn't meant to be told.
    Replica,
    Fleet,
    FleetIsAway,
}

impl Reach {
    fn of_fleet(was_reached: bool) -> Self {
        if was_reached { Self::Fleet } else { Self::FleetIsAway }
    }
}

impl Journal {
    /// Takes in what the other replicas have done.
    pub async fn refresh(&self) -> Reach {
        match self.fleet.load_full() {
            Some(fleet) => Reach::of_fleet(fleet.refresh().await),
            None => Reach::Replica,
        }
    }

    /// `None` if no such write is in doubt.
    pub async fn resolve(&self, id: Id, was_made: bool) -> Option<Reach> {
        {
            let mut store = self.store.lock();
            store.contents.doubts.get(id)?;
            store.record(Event::Resolved { id, at: unix_millis(), was_made });
        }
        Some(self.spread(self.fleet.load_full().map(|fleet| fleet.resolve(id, was_made)).into_iter().collect()).await)
    }

    /// They are in the store when this returns.
    pub fn give_orders(&self, orders: Vec<Override>) -> impl Future<Output = Reach> {
        let (fleet, mut asked) = (self.fleet.load_full(), Vec::new());
        for mut order in orders {
            let mut store = self.store.lock();
            // It must stand even if the last one came from a replica whose clock is ahead.
            order.id = store.contents.orders.get(&order.route).map_or(order.id, |last| order.id.max(Id(last.id.0 + 1)));
            store.record(Event::Overridden(order.clone()));
            drop(store);
            asked.extend(fleet.as_ref().filter(|_| !order.is_local).map(|fleet| fleet.order(&order)));
        }
        self.spread(asked)
    }

    pub async fn accept_gap(&self) -> Reach {
        self.store.accept_gap();
        self.spread(Vec::new()).await;
        match self.fleet.load_full() {
            Some(fleet) => Reach::of_fleet(fleet.accept_gap().await && fleet.refresh().await),
            None => Reach::Replica,
        }
    }

    async fn spread(&self, mut asked: Vec<Confirmation>) -> Reach {
        let _ = tokio::time::timeout(WRITE_WITHIN, self.store.until_written()).await;
        // They are done in order.
        match asked.pop() {
            Some(last) => Reach::of_fleet(last.wait().await),
            None => Reach::Replica,
        }
    }
}
