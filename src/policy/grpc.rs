//! gRPC's status codes: which of them count against a gateway, and which stand for breakerd's own errors.

use super::code::{Code, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(u8);

/// For each code in order, this has its name and the HTTP status that Google's APIs give for the same thing.
const KNOWN: [(&str, u16); Status::COUNT] = [
    ("OK", 200),
    ("CANCELLED", 499),
    ("UNKNOWN", 500),
    ("INVALID_ARGUMENT", 400),
    ("DEADLINE_EXCEEDED", 504),
    ("NOT_FOUND", 404),
    ("ALREADY_EXISTS", 409),
    ("PERMISSION_DENIED", 403),
    ("RESOURCE_EXHAUSTED", 429),
    ("FAILED_PRECONDITION", 400),
    ("ABORTED", 409),
    ("OUT_OF_RANGE", 400),
    ("UNIMPLEMENTED", 501),
    ("INTERNAL", 500),
    ("UNAVAILABLE", 503),
    ("DATA_LOSS", 500),
    ("UNAUTHENTICATED", 401),
];

impl Status {
    pub const COUNT: usize = 17;
    pub const OK: Self = Self(0);
    pub const CANCELLED: Self = Self(1);
    pub const UNKNOWN: Self = Self(2);
    const INVALID_ARGUMENT: Self = Self(3);
    pub const DEADLINE_EXCEEDED: Self = Self(4);
    pub const RESOURCE_EXHAUSTED: Self = Self(8);
    const UNIMPLEMENTED: Self = Self(12);
    const UNAVAILABLE: Self = Self(14);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub fn numbered(code: u8) -> Option<Self> {
        (usize::from(code) < Self::COUNT).then_some(Self(code))
    }

    /// Returns the status for one of breakerd's own errors. Clients retry UNAVAILABLE, so it is only for what was not sent.
    pub fn of_error(code: Code) -> Self {
        match code {
            Code::Timeout | Code::UploadTimeout => Self::DEADLINE_EXCEEDED,
            _ if code.verdict() == Verdict::Unknown => Self::UNKNOWN,
            Code::BadRequest => Self::INVALID_ARGUMENT,
            Code::BodyTooLarge => Self::RESOURCE_EXHAUSTED,
            Code::NoRoute => Self::UNIMPLEMENTED,
            _ => Self::UNAVAILABLE,
        }
    }

    pub fn code(self) -> u8 {
        self.0
    }

    pub fn name(self) -> &'static str {
        KNOWN[usize::from(self.0)].0
    }

    pub fn as_http(self) -> u16 {
        KNOWN[usize::from(self.0)].1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Statuses(u32);

impl Statuses {
    /// Returns the default `failure_grpc_statuses`: UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE and DATA_LOSS.
    pub fn usual_failures() -> Self {
        [2, 4, 13, 14, 15].map(Status).into_iter().collect()
    }

    pub fn contains(self, status: Status) -> bool {
        self.0 >> status.0 & 1 == 1
    }
}

impl FromIterator<Status> for Statuses {
    fn from_iter<I: IntoIterator<Item = Status>>(statuses: I) -> Self {
        Self(statuses.into_iter().fold(0, |set, status| set | 1 << status.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::health::is_default_failure;

    #[test]
    fn only_a_call_that_was_not_sent_is_unavailable() {
        for code in Code::ALL {
            let is_safe_to_repeat = code.status() == 503 && code.verdict() == Verdict::NotSent;
            assert_eq!(Status::of_error(code) == Status::UNAVAILABLE, is_safe_to_repeat, "{code:?}");
        }
    }

    #[test]
    fn the_usual_failures_are_the_statuses_whose_http_equivalents_are() {
        let failures: Statuses = Status::all().filter(|status| is_default_failure(status.as_http())).collect();
        assert_eq!(failures, Statuses::usual_failures());
        assert!(Status::all().filter(|&status| failures.contains(status)).map(Status::code).eq([2, 4, 13, 14, 15]));
    }
}
