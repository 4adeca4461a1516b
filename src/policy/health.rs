//! What a call's result says about the upstream's health.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::grpc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallOutcome {
    Success,
    Failure,
    /// Says nothing about the upstream: a rate limit, a replay, the caller's fault, or breakerd's own limits.
    Ignored,
    /// Refused by the circuit.
    Blocked,
}

impl CallOutcome {
    pub const ALL: [Self; 4] = [Self::Success, Self::Failure, Self::Ignored, Self::Blocked];

    pub fn name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Failure => "failure",
            Self::Ignored => "ignored",
            Self::Blocked => "blocked",
        }
    }
}

/// What an upstream's answer says about itself.
#[derive(Clone, Copy, Debug)]
pub struct UpstreamResponse {
    /// For a gRPC status, the one that means the same.
    pub status: u16,
    pub grpc_status: Option<grpc::Status>,
    /// The upstream repeats what it answered to an earlier request with the same key.
    pub is_replay: bool,
    pub retry_after: Option<Duration>,
    pub forbids_retry: bool,
    /// By the first of its route's rules that matches, or by its gRPC status.
    pub counts_as: Option<CallOutcome>,
}

impl UpstreamResponse {
    pub fn of(status: u16) -> Self {
        Self { status, grpc_status: None, is_replay: false, retry_after: None, forbids_retry: false, counts_as: None }
    }

    /// A decline is a success here: the gateway did its job.
    pub fn outcome(&self, failure_statuses: &Statuses) -> CallOutcome {
        if self.is_replay { CallOutcome::Ignored } else { self.original_outcome(failure_statuses) }
    }

    /// What it counted as when it was first given.
    pub fn original_outcome(&self, failure_statuses: &Statuses) -> CallOutcome {
        if let Some(outcome) = self.counts_as {
            outcome
        } else if failure_statuses.contains(self.status) {
            CallOutcome::Failure
        } else if self.status == 429 {
            CallOutcome::Ignored
        } else {
            CallOutcome::Success
        }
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

    /// The members of a class such as "5xx", less those that blame the request and not the upstream's health.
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

/// As a TOML array.
impl fmt::Display for Statuses {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let classes: Vec<u16> =
            (3..6).filter(|&class| Self::class(class).all(|status| self.contains(status))).collect();
        let covered: Self = classes.iter().flat_map(|&class| Self::class(class)).collect();
        let numbers = Self::RANGE.filter(|&status| self.contains(status) && !covered.contains(status));
        let items: Vec<String> = numbers
            .map(|status| status.to_string())
            .chain(classes.iter().map(|class| format!("\"{class}xx\"")))
            .collect();
        write!(formatter, "[{}]", items.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_upstreams_own_trouble_is_a_failure() {
        let failures = Statuses::class(5).collect();
        let outcome = |status| UpstreamResponse::of(status).outcome(&failures);
        for status in [200, 302, 400, 402, 404, 422, 501, 505, 999] {
            assert_eq!(outcome(status), CallOutcome::Success, "{status}");
        }
        for status in [500, 502, 503, 504, 599] {
            assert_eq!(outcome(status), CallOutcome::Failure, "{status}");
        }
        assert_eq!(outcome(429), CallOutcome::Ignored);
        assert_eq!(
            UpstreamResponse { is_replay: true, ..UpstreamResponse::of(500) }.outcome(&failures),
            CallOutcome::Ignored
        );
    }

    #[test]
    fn the_4xx_class_spares_declines() {
        let failures: Statuses = Statuses::class(4).chain([503]).collect();
        assert_eq!([401, 402, 422].map(|status| failures.contains(status)), [true, false, false]);
        assert_eq!(failures.to_string(), r#"[503, "4xx"]"#);
    }
}
