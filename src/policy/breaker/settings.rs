use std::time::Duration;

use crate::policy::outcome::Statuses;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub consecutive_failures: u32,
    pub failure_rate: Option<f64>,
    pub window: Duration,
    pub min_calls: u32,
    pub cooldown: Duration,
    pub max_cooldown: Duration,
    pub successes_to_close: u32,
    pub failure_statuses: Statuses,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            consecutive_failures: 5,
            failure_rate: Some(0.8),
            window: Duration::from_secs(10),
            min_calls: 20,
            cooldown: Duration::from_secs(2),
            max_cooldown: Duration::from_secs(2),
            successes_to_close: 2,
            failure_statuses: Statuses::class(5).collect(),
        }
    }
}
