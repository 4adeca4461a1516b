//! What a call says about its gateway's health. What became of its payment is a separate question, for the `outcome` module.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// What a call counts as for the breaker. Users see this as `outcome` in the access log and the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CallOutcome {
    Success,
    Failure,
    /// The call says nothing about the gateway's health, as with a 429, a replay, a bad request or one of our own limits.
    Ignored,
    /// The circuit refused the call.
    Blocked,
}

impl CallOutcome {
    pub const ALL: [Self; 4] = [Self::Success, Self::Failure, Self::Ignored, Self::Blocked];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Returns whether this status is one of the defaults of `failure_statuses`: 408, 424, and 5xx except 501 and 505.
pub fn is_default_failure(status: u16) -> bool {
    matches!(status, 408 | 424 | 500 | 502..=504 | 506..600)
}

/// A set of HTTP statuses from 300 to 599.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statuses([u128; 3]);

impl Statuses {
    pub const RANGE: Range<u16> = 300..600;

    /// Returns the statuses in a class such as "5xx", except those that blame the request and not the gateway's health.
    pub fn class(hundreds: u16) -> impl Iterator<Item = u16> {
        (hundreds * 100..(hundreds + 1) * 100).filter(|status| ![402, 422, 429, 501, 505].contains(status))
    }

    pub fn contains(&self, status: u16) -> bool {
        Self::RANGE.contains(&status) && self.0[usize::from(status / 100 - 3)] >> (status % 100) & 1 == 1
    }
}

impl FromIterator<u16> for Statuses {
    fn from_iter<I: IntoIterator<Item = u16>>(statuses: I) -> Self {
        let mut set = Self::default();
        for status in statuses.into_iter().filter(|status| Self::RANGE.contains(status)) {
            set.0[usize::from(status / 100 - 3)] |= 1 << (status % 100);
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_4xx_class_spares_declines() {
        let failures: Statuses = Statuses::class(4).chain([503]).collect();
        assert_eq!([401, 402, 422].map(|status| failures.contains(status)), [true, false, false]);
        assert_eq!([399, 400, 499, 500, 503].map(|status| failures.contains(status)), [false, true, true, false, true]);
    }
}
