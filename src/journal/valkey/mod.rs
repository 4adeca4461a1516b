//! The journal's second copy, in a Valkey that all replicas share. When Valkey fails, only claims have to wait for it.

mod batches;
mod connection;
mod fleet;
mod gossip;
mod health;
mod mirror;
mod outbox;
mod reconcile;
mod restore;
mod script;
mod thread;

pub use fleet::{Confirmation, Fleet, Replica, RouteStatus, Routes, Status, Verdict};
pub use gossip::Values;
pub use health::{CLAIM_WAIT, Health, LARGE_SKEW, MAY_EVICT};
pub use outbox::Operation;
pub use reconcile::{Release, Turn};
pub use thread::start_fleet;
