//! Decisions only. Nothing here does I/O or reads a clock: time and the seed of any randomness are arguments.

// clippy.toml lists what that rules out.
#![forbid(clippy::disallowed_methods, clippy::disallowed_types, clippy::disallowed_macros)]

pub mod admission;
pub mod breaker;
pub mod code;
pub mod delivery;
pub mod flow_control;
mod generations;
pub mod gossip;
pub mod grpc;
pub mod handshakes;
pub mod health;
pub mod keep;
pub mod limiter;
pub mod limits;
pub mod memory;
pub mod outcome;
pub mod pool;
pub mod rate;
pub mod recent;
pub mod reconcile;
pub mod repeat;
pub mod replay;
pub mod response;
pub mod retry;
pub mod sent_keys;
pub mod simulation;
mod window;

/// A point in time, as the time since an origin of the caller's choosing.
pub type Moment = std::time::Duration;

/// Returns the first multiple of `period` after `now`.
pub fn next_multiple(period: std::time::Duration, now: Moment) -> Moment {
    now + period - Moment::from_nanos((now.as_nanos() % period.as_nanos()) as u64)
}

/// Returns the moment by which an attempt must stop waiting in breakerd: halfway to its deadline. If it waited longer,
/// the gateway could be blamed for a timeout although it had little of the time.
pub fn halfway(deadline: Moment, now: Moment) -> Moment {
    now + deadline.saturating_sub(now) / 2
}

/// Property tests try the same cases on every run. `PROPTEST_CASES` asks for more.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
