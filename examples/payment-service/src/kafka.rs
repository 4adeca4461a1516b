//! Reads orders and records their verdicts: first publish, and only then commit.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::{BorrowedMessage, Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, Message};
use serde_json::{Value, json};
use tracing::{error, info, warn};

use crate::order::{Order, Verdict};

/// A dead letter's header: when its `Retry-After` ends, in milliseconds since 1970.
pub const RETRY_AT: &str = "retry-at";
pub const KAFKA_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, clap::Args)]
#[group(id = "kafka")]
pub struct Settings {
    #[arg(long, env = "KAFKA_BROKERS", default_value = "127.0.0.1:9092")]
    kafka_brokers: String,
    /// The orders' topic, and the start of every other topic's and group's name
    #[arg(long, env = "ORDERS_TOPIC", default_value = "orders")]
    orders_topic: String,
}

#[derive(Clone, Copy)]
pub enum Topic {
    Orders,
    Results,
    DeadLetters,
    Rejected,
    Reconciliation,
}

#[derive(Clone)]
pub struct Kafka {
    settings: Settings,
    producer: FutureProducer,
}

impl Kafka {
    pub fn new(settings: Settings) -> Result<Self> {
        let producer = ClientConfig::new()
            .set("bootstrap.servers", &settings.kafka_brokers)
            .set("acks", "all")
            .set("enable.idempotence", "true")
            .set("message.timeout.ms", "30000")
            .set("linger.ms", "0")
            .create()?;
        Ok(Self { settings, producer })
    }

    pub fn name(&self, topic: Topic) -> String {
        let suffix = match topic {
            Topic::Orders => "",
            Topic::Results => ".results",
            Topic::DeadLetters => ".dead-letters",
            Topic::Rejected => ".rejected",
            Topic::Reconciliation => ".reconciliation",
        };
        format!("{}{suffix}", self.settings.orders_topic)
    }

    /// Returns once every in-sync replica has the record.
    pub fn publish(&self, record: FutureRecord<[u8], [u8]>) -> Result<()> {
        let failed = format!("could not publish to {}", record.topic);
        let delivery = self.producer.send_result(record).map_err(|(error, _)| error).context(failed.clone())?;
        futures_executor::block_on(delivery)?.map_err(|(error, _)| error).context(failed)?;
        Ok(())
    }

    /// Publishes the verdict on a message to the topic where it belongs.
    pub fn record(&self, message: &impl Message, verdict: &Verdict) -> Result<()> {
        let origin = format!("{}/{}/{}", message.topic(), message.partition(), message.offset());
        self.publish_verdict(message.payload(), message.timestamp().to_millis(), &origin, verdict)
    }

    /// Publishes the verdict on an order that is known only from the gateway's search.
    pub fn record_without_message(&self, order: &Order, verdict: &Verdict) -> Result<()> {
        self.publish_verdict(Some(&serde_json::to_vec(order)?), None, "search", verdict)
    }

    fn publish_verdict(
        &self,
        payload: Option<&[u8]>,
        placed: Option<i64>,
        origin: &str,
        verdict: &Verdict,
    ) -> Result<()> {
        let order = payload.and_then(Order::parse);
        let order_id = order.as_ref().map(|order| order.order_id.as_str());
        let mut headers = OwnedHeaders::new().insert(Header { key: "origin", value: Some(origin) });
        let mut add_header = |key, value: &str| headers = headers.clone().insert(Header { key, value: Some(value) });
        let result = |status, field: &str, value: Value| {
            let amount_cents = order.as_ref().map(|order| order.amount_cents);
            json!({"order_id": order_id, "amount_cents": amount_cents, "status": status, field: value}).to_string()
        };

        let (topic, result) = match verdict {
            Verdict::Approved { charge } => {
                info!(order_id, charge, "approved");
                (Topic::Results, Some(result("approved", "charge", json!(charge))))
            }
            Verdict::Declined { reason } => {
                info!(order_id, reason, "declined");
                (Topic::Results, Some(result("declined", "reason", json!(reason))))
            }
            Verdict::Later { reason, wait } => {
                warn!(order_id, reason, "not charged: dead-lettering it");
                add_header("reason", reason);
                add_header(RETRY_AT, &(SystemTime::UNIX_EPOCH.elapsed()? + *wait).as_millis().to_string());
                (Topic::DeadLetters, None)
            }
            Verdict::Rejected { reason } => {
                error!(order_id, reason, origin, "rejected: it needs fixing");
                add_header("reason", reason);
                (Topic::Rejected, None)
            }
            Verdict::Unknown { reason } => {
                warn!(order_id, reason, "may have been charged: sending it to reconciliation");
                add_header("reason", reason);
                (Topic::Reconciliation, None)
            }
        };

        let topic = self.name(topic);
        let mut record = FutureRecord::to(&topic).headers(headers);
        record.key = order_id.map(str::as_bytes);
        if let Some(result) = &result {
            record.payload = Some(result.as_bytes());
        } else {
            // A copy that the broker refused for its size would block the partition for good. `origin` leads to the original.
            record.payload = payload.filter(|payload| payload.len() <= Order::MAX_BYTES);
            record.timestamp = placed;
        }
        self.publish(record)
    }

    pub fn inbox(&self, topic: Topic) -> Result<Inbox<'_>> {
        let topic = self.name(topic);
        let consumer = ClientConfig::new()
            .set("bootstrap.servers", &self.settings.kafka_brokers)
            .set("group.id", format!("{topic}.payment-service"))
            .set("enable.auto.commit", "false")
            .set("auto.offset.reset", "earliest")
            .set("allow.auto.create.topics", "true")
            .set("session.timeout.ms", "10000")
            .create()?;
        Ok(Inbox { kafka: self, topic, consumer })
    }
}

pub struct Inbox<'a> {
    kafka: &'a Kafka,
    pub topic: String,
    pub consumer: BaseConsumer,
}

impl Inbox<'_> {
    pub fn subscribe(&self) -> Result<()> {
        Ok(self.consumer.subscribe(&[&self.topic])?)
    }

    /// Returns the offset after the last message, for each partition that has any.
    pub fn ends(&self) -> Result<HashMap<i32, i64>> {
        // On the consumer's connection, each of these requests would wait behind a fetch that the broker is holding.
        let client = self.kafka.producer.client();
        let mut ends = HashMap::new();
        for topic in client.fetch_metadata(Some(&self.topic), KAFKA_TIMEOUT)?.topics() {
            match topic.error().map(RDKafkaErrorCode::from) {
                // The topic doesn't exist, or is only now being created.
                None | Some(RDKafkaErrorCode::UnknownTopicOrPartition | RDKafkaErrorCode::LeaderNotAvailable) => {}
                Some(error) => bail!("could not read {}: {error}", self.topic),
            }
            for partition in topic.partitions() {
                let (start, end) = client.fetch_watermarks(&self.topic, partition.id(), KAFKA_TIMEOUT)?;
                ends.extend((start < end).then_some((partition.id(), end)));
            }
        }
        Ok(ends)
    }

    /// Waits only briefly, so that the caller can notice a signal. A fatal error is the only kind that librdkafka doesn't retry.
    pub fn next(&self) -> Result<Option<BorrowedMessage<'_>>> {
        match self.consumer.poll(Duration::from_millis(200)).transpose() {
            Err(error) if self.consumer.client().fatal_error().is_none() => {
                warn!(%error, "could not read from Kafka");
                Ok(None)
            }
            polled => Ok(polled?),
        }
    }

    /// After an error the caller must stop: a later commit would skip this message.
    pub fn settle(&self, message: &BorrowedMessage, verdict: &Verdict) -> Result<()> {
        self.kafka.record(message, verdict)?;
        if let Err(error) = self.consumer.commit_message(message, CommitMode::Sync) {
            warn!(%error, "could not commit, so the order may be delivered again");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::Offset;
    use rdkafka::mocking::MockCluster;
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

    use super::*;

    #[test]
    fn an_offset_is_committed_only_once_the_broker_has_the_verdict() -> Result<()> {
        let cluster = MockCluster::new(1)?;
        cluster.create_topic("orders", 1, 1)?;
        let kafka = Kafka::new(Settings { kafka_brokers: cluster.bootstrap_servers(), orders_topic: "orders".into() })?;
        kafka.publish(FutureRecord::to("orders").payload(br#"{"order_id": "A", "amount_cents": 1}"#))?;
        let inbox = kafka.inbox(Topic::Orders)?;
        inbox.subscribe()?;
        let message = (0..300).find_map(|_| inbox.next().transpose()).context("no order arrived")??;
        let committed = || anyhow::Ok(inbox.consumer.committed(Duration::from_secs(60))?.elements()[0].offset());
        let approved = Verdict::Approved { charge: Some("ch_1".into()) };

        cluster.request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE]);
        assert!(inbox.settle(&message, &approved).is_err());
        assert_eq!(committed()?, Offset::Invalid);

        inbox.settle(&message, &approved)?;
        assert_eq!(committed()?, Offset::Offset(1));
        Ok(())
    }
}
