//! Logs why an upstream's connections fail, without a line for every call that meets the same cause.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::clock;
use crate::http::causes;
use crate::policy::Moment;

/// A cause of failure is logged once in this time, however many calls meet it.
const REPEAT_CAUSE_AFTER: Duration = Duration::from_secs(10);
const MOST_CAUSES: usize = 8;

pub struct CauseLog {
    upstream: Arc<str>,
    logged: Mutex<HashMap<String, Moment>>,
}

impl CauseLog {
    pub fn new(upstream: Arc<str>) -> Self {
        Self { upstream, logged: Mutex::default() }
    }

    /// Logging these errors is safe: hyper, rustls and the system describe a fault without quoting any traffic.
    pub fn warn(&self, event: &str, error: &(dyn Error + 'static), likely_cause: Option<String>) {
        let cause = causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": ");
        let now = clock::now();
        let mut logged = self.logged.lock();
        logged.retain(|_, at| now < *at + REPEAT_CAUSE_AFTER);
        // rustls's message for an expired certificate changes every second, so it would never count as a repeat.
        let key = likely_cause.as_ref().unwrap_or(&cause);
        if logged.len() < MOST_CAUSES && !logged.contains_key(key) {
            tracing::warn!(upstream = &*self.upstream, cause, likely_cause, "{event}");
            logged.insert(key.clone(), now);
        }
    }
}
