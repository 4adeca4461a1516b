//! The codes of breakerd's own errors, and what each tells the caller about whether the gateway got its request.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// An error that breakerd itself responds with. Callers see its name in the `Breakerd-Error` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    CircuitOpen,
    Overloaded,
    ConnectFailed,
    BadRequest,
    UploadTimeout,
    BodyTooLarge,
    NoRoute,
    Timeout,
    ConnectionLost,
    BadResponse,
    SentBefore,
    KeyUnchecked,
    Duplicate,
    RateLimited,
}

/// The value of the `Breakerd-Delivery` header, which tells the caller whether the gateway may have got its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    /// The gateway never got the request, so the caller may safely send it again or elsewhere.
    NotSent,
    /// The gateway may have acted on the request, or on an earlier one with the same key.
    Unknown,
}

impl Code {
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.as_array().expect("the lengths are equal");

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Returns the HTTP status of the response that reports this error.
    pub fn status(self) -> u16 {
        self.status_and_verdict().0
    }

    pub fn verdict(self) -> Verdict {
        self.status_and_verdict().1
    }

    fn status_and_verdict(self) -> (u16, Verdict) {
        match self {
            Self::BadRequest => (400, Verdict::NotSent),
            Self::UploadTimeout => (408, Verdict::NotSent),
            Self::BodyTooLarge => (413, Verdict::NotSent),
            Self::NoRoute => (501, Verdict::NotSent),
            Self::CircuitOpen | Self::Overloaded | Self::ConnectFailed | Self::RateLimited => (503, Verdict::NotSent),
            Self::Duplicate => (409, Verdict::Unknown),
            Self::SentBefore | Self::KeyUnchecked => (503, Verdict::Unknown),
            Self::Timeout | Self::ConnectionLost | Self::BadResponse => (504, Verdict::Unknown),
        }
    }
}

impl Verdict {
    pub fn name(self) -> &'static str {
        self.into()
    }
}
