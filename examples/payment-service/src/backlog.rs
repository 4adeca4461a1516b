//! The messages that wait in a topic, up to the end that it has now.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use rdkafka::consumer::Consumer;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::kafka::{Inbox, KAFKA_TIMEOUT};
use crate::order::Verdict;
use crate::stop::Stop;

pub struct Backlog<'a> {
    inbox: Inbox<'a>,
    ends: HashMap<i32, i64>,
}

impl<'a> Backlog<'a> {
    pub fn of(inbox: Inbox<'a>) -> Result<Self> {
        let mut ends = inbox.ends()?;
        drop_finished(&mut ends, &inbox)?;
        Ok(Self { inbox, ends })
    }

    /// Records a verdict on each message, and returns how many there were.
    pub fn settle(self, stop: &Stop, decide: impl Fn(&BorrowedMessage) -> Result<Verdict>) -> Result<u64> {
        let Self { inbox, mut ends } = self;
        // As members of one group, two runs at once share the messages.
        inbox.subscribe()?;
        let mut settled = 0;
        while !ends.is_empty() {
            ensure!(!stop.is_asked(), "stopped early: the next run goes on from here");
            let Some(message) = inbox.next()? else {
                drop_finished(&mut ends, &inbox)?;
                continue;
            };
            let Some(&end) = ends.get(&message.partition()).filter(|&&end| message.offset() < end) else { continue };
            inbox.settle(&message, &decide(&message)?)?;
            settled += 1;
            if message.offset() + 1 == end {
                ends.remove(&message.partition());
            }
        }
        Ok(settled)
    }
}

/// Forgets the partitions that another run has finished, earlier or meanwhile.
fn drop_finished(ends: &mut HashMap<i32, i64>, inbox: &Inbox) -> Result<()> {
    if ends.is_empty() {
        return Ok(());
    }
    let mut partitions = TopicPartitionList::new();
    for &partition in ends.keys() {
        partitions.add_partition(&inbox.topic, partition);
    }
    for committed in inbox.consumer.committed_offsets(partitions, KAFKA_TIMEOUT)?.elements() {
        if let Offset::Offset(next) = committed.offset() {
            ends.retain(|&partition, &mut end| partition != committed.partition() || next < end);
        }
    }
    Ok(())
}
