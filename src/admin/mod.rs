//! The admin port, which serves the circuits' states, the controls, the metrics, the status page and health checks.
//!
//! `serve` maps each path to its handler, and is the place to start reading.

mod connections;
mod context;
mod controls;
mod doubts;
mod error;
mod events;
mod exposition;
mod fleet;
mod guard;
mod history;
mod metrics;
mod page;
mod pieces;
mod present;
mod serve;
mod state;

pub use context::Admin;
pub use controls::AcceptedGap;
pub use doubts::{
    DoubtList, MOST_AT_ONCE, ReleasedKey, ResolveMany, ResolvedMany, Target, cell, csv_header, csv_rows, is_control,
};
pub use fleet::FleetState;
pub use serve::serve;
pub use state::{Overview, RouteState, RunEnd};
