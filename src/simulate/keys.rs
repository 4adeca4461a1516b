//! Remembers idempotency keys: which ones belong to a running call, and what each finished one booked.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock};

use axum::http::StatusCode;

use super::entry::Entry;
use super::refusal::Refusal;

const CAPACITY: usize = 50_000;

#[derive(Clone)]
pub struct Key {
    pub text: Arc<str>,
    /// This hash is kept instead of the request's parameters, which may hold a card number.
    fingerprint: u64,
}

impl Key {
    pub const MAX_BYTES: usize = 255;

    pub fn new(text: &str, request: impl Hash) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self { text: text.into(), fingerprint: HASHER.hash_one(request) }
    }
}

#[derive(Default)]
pub struct Keys {
    uses: HashMap<Arc<str>, Use>,
    /// These are the finished keys, oldest first. Running keys need no queue, because the limit on calls bounds them.
    finished: VecDeque<Arc<str>>,
}

struct Use {
    fingerprint: u64,
    /// This is the entry that the key's call booked, or `None` while that call runs.
    booked: Option<Arc<Entry>>,
}

impl Keys {
    /// Returns the entry that the key booked before. If there is none, the caller holds the key and must release it.
    pub fn claim(&mut self, key: &Key) -> Result<Option<Arc<Entry>>, Refusal> {
        match self.uses.get(&key.text) {
            None => {
                self.uses.insert(Arc::clone(&key.text), Use { fingerprint: key.fingerprint, booked: None });
                Ok(None)
            }
            Some(earlier) if earlier.fingerprint != key.fingerprint => {
                let message = "This idempotency key was first used with other parameters.";
                Err(Refusal::idempotency(StatusCode::BAD_REQUEST, "idempotency_key_reused", message))
            }
            Some(Use { booked: None, .. }) => {
                let message = "A request with this idempotency key is still running.";
                Err(Refusal::idempotency(StatusCode::CONFLICT, "idempotency_key_in_use", message))
            }
            Some(Use { booked, .. }) => Ok(booked.clone()),
        }
    }

    /// Records what a key's call booked. A key that booked nothing is forgotten, so that it can be sent again.
    pub fn release(&mut self, key: Key, booked: Option<Arc<Entry>>) {
        if booked.is_none() {
            self.uses.remove(&key.text);
            return;
        }
        if self.finished.len() == CAPACITY
            && let Some(oldest) = self.finished.pop_front()
        {
            self.uses.remove(&oldest);
        }
        self.finished.push_back(Arc::clone(&key.text));
        self.uses.insert(key.text, Use { fingerprint: key.fingerprint, booked });
    }
}

#[cfg(test)]
mod tests {
    use super::super::ledger::Ledger;
    use super::super::ledger::tests::charge;
    use super::*;

    #[test]
    fn the_oldest_finished_key_is_forgotten_and_a_running_one_never() {
        let entry = charge(&mut Ledger::default(), "A-17");
        let key = |name: &str| Key::new(name, ());
        let mut keys = Keys::default();
        keys.claim(&key("running")).unwrap();
        for number in 0..=CAPACITY {
            let key = key(&number.to_string());
            keys.claim(&key).unwrap();
            keys.release(key, Some(Arc::clone(&entry)));
        }
        assert_eq!(keys.uses.len(), CAPACITY + 1);
        assert!(keys.claim(&key("running")).is_err());
        assert!(keys.claim(&key("0")).unwrap().is_none());
        assert!(keys.claim(&key("1")).unwrap().is_some());
    }
}
