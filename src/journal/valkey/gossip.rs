//! Carries gossip: small values that replicas publish in the background, each under a topic. Losing one does no harm.

use std::collections::HashMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::outbox::Operation;
use crate::journal::open::Journal;
use crate::key::KeyHash;
use crate::policy::gossip::{EXPIRES, Heard};

/// The values that a replica publishes in one round of gossip.
#[derive(Default)]
pub struct Values(Vec<String>);

impl Values {
    pub fn add(&mut self, topic: KeyHash, value: Option<impl Serialize>) {
        self.0.extend(value.and_then(|value| serde_json::to_string(&value).ok()).map(|json| format!("{topic} {json}")));
    }
}

/// The values that the other replicas have published since the previous round.
pub struct News {
    /// The next round passes this back, to get only later values.
    pub cursor: u64,
    /// This many replicas are alive, including this one.
    pub replicas: usize,
    by_topic: HashMap<KeyHash, Vec<Heard<String>>>,
}

impl News {
    /// Returns a topic's values, oldest first. A value that this release can't read is left out.
    pub fn on<T: DeserializeOwned>(&self, topic: KeyHash) -> Vec<Heard<T>> {
        let read = |Heard { replica, age, value }: &Heard<String>| {
            Some(Heard { replica: *replica, age: *age, value: serde_json::from_str(value).ok()? })
        };
        self.by_topic.get(&topic).into_iter().flatten().filter_map(read).collect()
    }

    /// Parses the script's result: a line with the cursor, the replicas and the time in microseconds, then a line for each value.
    fn parse(text: &str) -> Option<Self> {
        let mut lines = text.lines();
        let mut numbers = lines.next()?.split(' ').map(|number| number.parse::<u64>().ok());
        let (cursor, replicas, now) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let value = |line: &str| {
            let mut parts = line.splitn(4, ' ');
            let age = Duration::from_micros(now.saturating_sub(parts.next()?.parse().ok()?));
            let (replica, topic) = (KeyHash::of(parts.next()?.as_bytes()).0, parts.next()?.parse().ok()?);
            Some((topic, Heard { replica, age, value: parts.next()?.to_owned() }))
        };
        let mut by_topic = HashMap::<_, Vec<_>>::new();
        for (topic, heard) in lines.filter_map(value) {
            by_topic.entry(topic).or_default().push(heard);
        }
        Some(Self { cursor, replicas: (replicas as usize).max(1), by_topic })
    }
}

impl Journal {
    /// Publishes values and returns the other replicas'. A `cursor` of 0 asks for every value that is current.
    ///
    /// Returns `None` if there is no fleet, or while Valkey is away.
    pub async fn gossip(&self, values: Values, cursor: u64) -> Option<News> {
        let fleet = self.fleet.load_full().filter(|fleet| fleet.is_usable())?;
        let round = json!({ "values": values.0, "cursor": cursor.to_string(), "lasts": EXPIRES.as_millis() as u64 });
        News::parse(&fleet.send(Operation::new("gossip", &round)).result().await?)
    }
}
