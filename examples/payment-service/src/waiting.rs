//! Follows the reconciliation topic, to know which orders are still waiting. A service with a database would ask that.
//!
//! A message makes its order wait, and a tombstone ends the wait. Every replica reads the whole topic, because breakerd
//! may ask any of them about any order.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rdkafka::consumer::Consumer;
use rdkafka::message::OwnedMessage;
use rdkafka::producer::FutureRecord;
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::kafka::{Inbox, Kafka, Topic};

/// A longer read goes on at breakerd's next request.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Waiting<'a> {
    kafka: &'a Kafka,
    inbox: Inbox<'a>,
    /// The offset of the next message to read, for each partition that is being followed.
    positions: HashMap<i32, i64>,
    orders: HashMap<Vec<u8>, OwnedMessage>,
}

impl<'a> Waiting<'a> {
    pub fn new(kafka: &'a Kafka) -> Result<Self> {
        let inbox = kafka.inbox(Topic::Reconciliation)?;
        Ok(Self { kafka, inbox, positions: HashMap::new(), orders: HashMap::new() })
    }

    /// Returns the order's message if the order is waiting.
    pub fn get(&mut self, order_id: &str) -> Result<Option<OwnedMessage>> {
        self.catch_up()?;
        Ok(self.orders.get(order_id.as_bytes()).cloned())
    }

    pub fn end(&self, order_id: &str) -> Result<()> {
        self.kafka.publish(FutureRecord::to(&self.inbox.topic).key(order_id.as_bytes()))
    }

    fn catch_up(&mut self) -> Result<()> {
        let began = Instant::now();
        let ends = self.inbox.ends()?;
        for &partition in ends.keys() {
            self.follow(partition)?;
        }
        while ends.iter().any(|(partition, end)| self.positions[partition] < *end) {
            ensure!(began.elapsed() < READ_TIMEOUT, "{} has not been read to its end yet", self.inbox.topic);
            let Some(message) = self.inbox.next()? else { continue };
            self.positions.insert(message.partition(), message.offset() + 1);
            let Some(order_id) = message.key() else { continue };
            if message.payload().is_some() {
                // The first message is kept, since a later one with its id was at most a repeat.
                self.orders.entry(order_id.into()).or_insert_with(|| message.detach());
            } else {
                self.orders.remove(order_id);
            }
        }
        Ok(())
    }

    fn follow(&mut self, partition: i32) -> Result<()> {
        if self.positions.contains_key(&partition) {
            return Ok(());
        }
        let mut added = TopicPartitionList::new();
        added.add_partition_offset(&self.inbox.topic, partition, Offset::Beginning)?;
        self.inbox.consumer.incremental_assign(&added)?;
        self.positions.insert(partition, 0);
        Ok(())
    }
}
