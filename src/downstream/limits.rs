//! The fixed limits on a caller's connection, over either HTTP version.

use std::time::Duration;

/// An idle connection is closed after this long. Clients' pools close theirs sooner, so no request meets our close.
pub const IDLE: Duration = Duration::from_secs(600);
pub const HEAD_WITHIN: Duration = Duration::from_secs(10);
pub const LARGEST_HEAD: usize = 32 << 10;
/// A caller that reads nothing for this long is cut off.
pub const UNREAD_FOR: Duration = Duration::from_secs(60);
