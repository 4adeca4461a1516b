//! Small values that replicas publish and hear in the background, each under a topic. Losing one does no harm.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::Fleet;
use super::outbox::Operation;
use crate::key::KeyHash;
use crate::policy::gossip::{EXPIRES, Heard};

/// What a replica has to say in one exchange.
#[derive(Default)]
pub struct Values(Vec<String>);

impl Values {
    pub fn add(&mut self, topic: KeyHash, value: Option<impl Serialize>) {
        self.0.extend(value.and_then(|value| serde_json::to_string(&value).ok()).map(|json| format!("{topic} {json}")));
    }
}

/// What the others have said since the exchange that gave `cursor`.
pub struct News {
    pub cursor: u64,
    /// That are alive, with this one.
    pub replicas: usize,
    by_topic: HashMap<KeyHash, Vec<Heard<String>>>,
}

impl News {
    /// Oldest first. What this release can't read is left out.
    pub fn on<T: DeserializeOwned>(&self, topic: KeyHash) -> Vec<Heard<T>> {
        let read = |Heard { replica, age, value }: &Heard<String>| {
            Some(Heard { replica: *replica, age: *age, value: serde_json::from_str(value).ok()? })
        };
        self.by_topic.get(&topic).into_iter().flatten().filter_map(read).collect()
    }

    /// A line with the cursor, the replicas and the time in microseconds, and then a line for each value.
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
        lines.filter_map(value).for_each(|(topic, heard)| by_topic.entry(topic).or_default().push(heard));
        Some(Self { cursor, replicas: (replicas as usize).max(1), by_topic })
    }
}

impl Fleet {
    /// `None` while Valkey is away. A `cursor` of 0 asks for every value that is current.
    pub async fn pool(self: &Arc<Self>, values: Values, cursor: u64) -> Option<News> {
        let exchange =
            || json!({ "values": values.0, "cursor": cursor.to_string(), "lasts": EXPIRES.as_millis() as u64 });
        let asked = self.is_usable().then(|| self.ask(Operation::new("pool", &exchange())))?;
        News::parse(&asked.result().await?)
    }
}
