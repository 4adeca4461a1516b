//! Everything that breakerd tells its operators. What a call reports passes through [`CallRecord`], which has no place
//! for a body, a path or a header.

mod access;
mod counters;
pub mod events;
pub mod history;
pub mod log;
mod record;
mod sink;
mod throttle;
pub mod trace;

pub use access::AccessLog;
pub use counters::{BUCKETS, Count, Counters, FIELDS, NamedField, STATUSES, UNREAD_CAUSES, Unread};
pub use events::Events;
pub use record::CallRecord;
pub use sink::dropped_lines;
pub use throttle::{AcceptErrors, REPEAT_WARNING_AFTER, Throttle};
