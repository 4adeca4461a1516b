//! `breakerd tune`: judges breaker settings by replaying an access log through the same breaker that serves traffic.
//!
//! `log` parses the files into each route's `calls`. `advice` uses `replay` to cost the present settings, the defaults
//! and some candidates, and `report` prints the result.

mod advice;
mod calls;
mod incidents;
mod log;
mod near_miss;
mod parallel;
mod replay;
mod report;

pub use advice::Advice;
pub use log::{MOST_FILES, ParsedLog};
pub use replay::Replicas;
pub use report::{Study, TuneReport};
