//! The real clock, in the form that `policy` takes as an argument.

use std::sync::LazyLock;
use std::time::Instant;

use jiff::Timestamp;

use crate::policy::Moment;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn now() -> Moment {
    ORIGIN.elapsed()
}

pub fn instant(moment: Moment) -> tokio::time::Instant {
    (*ORIGIN + moment).into()
}

/// The time of day at a past moment. Counted back from the present, so that it follows a corrected system clock.
pub fn time_of_day(moment: Moment) -> Timestamp {
    let present = Timestamp::now();
    present.checked_sub(now().saturating_sub(moment)).unwrap_or(present)
}

/// RFC 3339 with milliseconds, the form of every time that breakerd writes.
pub fn rfc3339(time: Timestamp) -> String {
    format!("{time:.3}")
}
