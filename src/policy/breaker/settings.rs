//! A breaker's settings and their defaults. `docs/configuration.md` describes each one.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::policy::grpc;
use crate::policy::health::{Statuses, is_default_failure};

/// The values of a route's `breaker` table. A rule whose setting is `None` is switched off.
#[derive(Clone, Debug, PartialEq, SmartDefault)]
pub struct Settings {
    #[default(Mode::Enforce)]
    pub mode: Mode,
    #[default(Auto::Fitted)]
    pub consecutive_failures: Auto<u32>,
    #[default(Some(0.8))]
    pub failure_rate: Option<f64>,
    #[default(Duration::from_secs(10))]
    pub window: Duration,
    #[default(20)]
    pub min_calls: u32,
    #[default(Some(Auto::Fitted))]
    pub slow_call: Option<Auto<Duration>>,
    /// Whether new calls wait while the gateway seems to hang. This has an effect only with `slow_call = "auto"`.
    #[default(true)]
    pub wait_on_silence: bool,
    #[default(Auto::Fitted)]
    pub cooldown: Auto<Duration>,
    #[default(Duration::from_secs(30))]
    pub max_cooldown: Duration,
    #[default(2)]
    pub successes_to_close: u32,
    /// A 408 is a failure by default because the gateway timed out on a request that breakerd had whole, so the caller
    /// isn't at fault. A 424 means that a service behind the gateway failed.
    #[default(Statuses::RANGE.filter(|&status| is_default_failure(status)).collect())]
    pub failure_statuses: Statuses,
    #[default(grpc::Statuses::usual_failures())]
    pub failure_grpc_statuses: grpc::Statuses,
    /// Whether the breaker gossips with the other replicas of a fleet.
    #[default(true)]
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Mode {
    Enforce,
    /// The circuit changes state as usual, but only a hold blocks calls.
    Shadow,
}

impl Mode {
    pub fn name(self) -> &'static str {
        self.into()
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
