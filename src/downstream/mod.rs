//! Callers' connections. This module accepts them, speaks HTTP/1.1 or HTTP/2, and hands each request to `call`.

mod h1;
mod h2;
mod listen;
mod permit;

use std::time::Duration;

pub use listen::accept;

/// An idle connection is closed after this long. Clients' pools close theirs sooner, so no request meets our close.
const IDLE: Duration = Duration::from_secs(600);
const HEAD_WITHIN: Duration = Duration::from_secs(10);
const LARGEST_HEAD: usize = 32 << 10;
/// A caller that reads nothing for this long is cut off.
const UNREAD_FOR: Duration = Duration::from_secs(60);
