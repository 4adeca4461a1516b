//! A circuit-breaker sidecar for payment gateways.

pub mod clock;
pub mod config;
pub mod policy;
pub mod units;
