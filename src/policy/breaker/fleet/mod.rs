//! Lets the replicas of a fleet judge a gateway together, so that they don't each pay to discover and probe an outage.
//!
//! There is no leader. Each replica publishes a [`Report`] of what it has seen (`gossip`), and draws its own
//! conclusions from the others' reports (`judge`).

mod gossip;
mod judge;
mod observations;
mod peers;
mod report;

pub use observations::Observations;
pub use peers::FleetView;
pub use report::Report;
