//! The faults that the simulator can be told to have, and their form in JSON.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use smart_default::SmartDefault;

use super::refusal::Refusal;
use crate::units;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, SmartDefault)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    #[serde(deserialize_with = "read_share")]
    errors: f64,
    #[serde(deserialize_with = "read_status")]
    #[default(500)]
    status: u16,
    #[serde(deserialize_with = "read_duration", serialize_with = "write_duration")]
    pub latency: Duration,
    #[serde(deserialize_with = "read_share")]
    hang: f64,
    #[serde(deserialize_with = "read_share")]
    resets: f64,
    pub after_charging: bool,
    #[serde(deserialize_with = "read_duration", serialize_with = "write_duration")]
    pub late_commit: Duration,
    #[serde(deserialize_with = "read_duration", serialize_with = "write_duration")]
    pub search_lag: Duration,
    pub ignore_keys: bool,
}

impl Faults {
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        // serde would also accept an array, and read its items as the fields in order.
        if !json.trim_ascii_start().starts_with(b"{") {
            return Err(r#"Faults are a JSON object, such as {"errors": 0.5}. An empty one clears them all."#.into());
        }
        let Json(faults) = Json::<Self>::from_bytes(json).map_err(|rejection| {
            let cause = std::error::Error::source(&rejection).map_or(rejection.body_text(), ToString::to_string);
            format!("Bad faults: {cause}")
        })?;
        // The margin lets shares such as 0.1, 0.2 and 0.7 add up to 1, although floats don't hold them exactly.
        if faults.errors + faults.hang + faults.resets > 1.0 + 1e-9 {
            return Err("Bad faults: errors, hang and resets are shares of the same calls, and add up to over 1".into());
        }
        if faults.after_charging && !faults.late_commit.is_zero() {
            return Err("Bad faults: after_charging books a write at once, and late_commit later. Set only one".into());
        }
        Ok(faults)
    }

    /// Returns the fault that a call suffers, if any. `roll` is a random number from 0 up to 1.
    pub fn pick(&self, roll: f64) -> Option<Fault> {
        if roll < self.errors {
            Some(Fault::Error(StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)))
        } else if roll < self.errors + self.hang {
            Some(Fault::Hang)
        } else {
            (roll < self.errors + self.hang + self.resets).then_some(Fault::Reset)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Error(StatusCode),
    Hang,
    Reset,
}

impl Fault {
    pub async fn response(self) -> Response {
        match self {
            Self::Error(status) => Refusal::gateway(status, "simulated_fault", "A simulated fault.").into_response(),
            // hyper drops this future when the client leaves.
            Self::Hang => std::future::pending().await,
            // A response that carries the fault is never sent. Its connection is reset instead.
            Self::Reset => Extension(self).into_response(),
        }
    }
}

fn read_share<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    let share = Value::deserialize(input)?.as_f64().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| D::Error::custom("expected a number from 0 to 1, such as 0.3 for 30% of calls"))
}

fn read_status<'de, D: Deserializer<'de>>(input: D) -> Result<u16, D::Error> {
    match Value::deserialize(input)?.as_u64() {
        Some(status @ 400..=599) => Ok(status as u16),
        _ => Err(D::Error::custom("expected a number from 400 to 599")),
    }
}

fn read_duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let value = Value::deserialize(input)?;
    units::parse_duration(value.as_str().unwrap_or(&value.to_string())).map_err(D::Error::custom)
}

fn write_duration<S: Serializer>(duration: &Duration, output: S) -> Result<S::Ok, S::Error> {
    output.serialize_str(&units::duration(*duration))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_strikes_its_own_share_of_calls() {
        let faults = Faults::parse(br#"{"errors": 0.1, "hang": 0.2, "resets": 0.3, "status": 503}"#).unwrap();
        let picked: Vec<_> = (0..100).map(|roll| faults.pick((f64::from(roll) + 0.5) / 100.0)).collect();
        let count = |fault| picked.iter().filter(|&&other| other == fault).count();
        assert_eq!(count(Some(Fault::Error(StatusCode::SERVICE_UNAVAILABLE))), 10);
        assert_eq!([count(Some(Fault::Hang)), count(Some(Fault::Reset)), count(None)], [20, 30, 40]);
        assert_eq!(Faults::default().pick(0.0), None);
    }

    #[test]
    fn what_is_shown_can_be_sent_back() {
        let faults = Faults::parse(br#"{"errors": 0.33, "hang": 0.56, "resets": 0.11, "latency": "1.5 s"}"#).unwrap();
        assert_eq!(Faults::parse(&serde_json::to_vec(&faults).unwrap()), Ok(faults));
    }
}
