//! What the journal holds in memory, and the questions that this memory answers. Nothing here does I/O.

mod claims;
mod doubts;
mod limits;
mod memory;
mod packed_id;
mod repeats;
mod scan;
mod schedule;
mod scopes;

pub use claims::{OriginalRequest, WriteState};
pub use doubts::{Doubts, Filter, KEEP_DOUBTS, MOST_DOUBTS, RouteRows, Row};
pub use limits::{Capacity, Limits, TRANSIENT};
pub use memory::State;
pub use repeats::{EarlierWrites, KnownWrite, Lookup};
pub use scan::{Piece, Scan, Snapshot};
pub use schedule::{Due, RouteKey};
