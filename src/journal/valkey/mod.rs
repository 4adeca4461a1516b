//! The journal's second copy, in a Valkey that all replicas share. When Valkey fails, only claims have to wait for it.

mod batches;
mod connection;
mod fleet;
mod gossip;
mod mirror;
mod outbox;
mod restore;

pub use batches::start_fleet;
pub use fleet::{Confirmation, Fleet, Health, Replica, RouteStatus, Routes, Status};
pub use gossip::Values;
pub use outbox::Operation;
