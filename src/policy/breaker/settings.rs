//! A breaker's settings and their defaults. `docs/configuration.md` describes each one.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::policy::grpc;
use crate::policy::health::Statuses;

/// The values of a route's `breaker` table. A rule whose setting is `None` is switched off.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub mode: Mode,
    pub consecutive_failures: Auto<u32>,
    pub failure_rate: Option<f64>,
    pub window: Duration,
    pub min_calls: u32,
    pub slow_call: Option<Auto<Duration>>,
    /// Whether new calls wait while the gateway seems to hang. This has an effect only with `slow_call = "auto"`.
    pub wait_on_silence: bool,
    pub cooldown: Auto<Duration>,
    pub max_cooldown: Duration,
    pub successes_to_close: u32,
    pub failure_statuses: Statuses,
    pub failure_grpc_statuses: grpc::Statuses,
    /// Whether the breaker gossips with the other replicas of a fleet.
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Enforce,
    /// The circuit changes state as usual, but only a hold blocks calls.
    Shadow,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Shadow => "shadow",
        }
    }
}

/// A threshold that is either fitted to the route's traffic (`"auto"`) or exactly what the user set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auto<T> {
    Fitted,
    Exactly(T),
}

impl Settings {
    /// Sets `cooldown`, and gives `max_cooldown` the default that goes with it.
    pub fn with_cooldown(self, cooldown: Auto<Duration>) -> Self {
        let max_cooldown = if let Auto::Exactly(cooldown) = cooldown { cooldown } else { Self::default().max_cooldown };
        Self { cooldown, max_cooldown, ..self }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            consecutive_failures: Auto::Fitted,
            failure_rate: Some(0.8),
            window: Duration::from_secs(10),
            min_calls: 20,
            slow_call: Some(Auto::Fitted),
            wait_on_silence: true,
            cooldown: Auto::Fitted,
            max_cooldown: Duration::from_secs(30),
            successes_to_close: 2,
            // A 408 means that the gateway timed out on a request that breakerd had whole, so the caller isn't at
            // fault. A 424 means that a service behind the gateway failed.
            failure_statuses: Statuses::class(5).chain([408, 424]).collect(),
            failure_grpc_statuses: grpc::Statuses::usual_failures(),
            shared: true,
        }
    }
}
