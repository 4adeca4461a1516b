//! The test kit. It uses plain threads and blocking sockets, so that a test decides every byte on the wire.
//!
//! - [`Sidecar`] launches breakerd in a temporary [`Folder`].
//! - [`Client`] is an HTTP/1.1 caller, and [`Gateway`] is an HTTP/1.1 gateway that follows a test's script.
//! - [`http2`] is an HTTP/2 peer that works frame by frame, as a caller or as a gateway.
//! - [`payments`] is a gateway that books payments in a ledger, and the audit that the chaos tests make of it.
//!
//! The kit reports a problem by panicking.

mod client;
mod errors;
mod gateway;
pub mod grpc;
pub mod http2;
pub mod payments;
mod process;
mod reply;
mod server;
mod sidecar;
mod tls;
mod tunnel;
mod wire;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

pub use client::{Client, charge, get, request};
pub use errors::assert_error;
pub use gateway::Gateway;
pub use process::{Finished, Folder, Process, Unread};
pub use reply::{Gate, Reply};
pub use rustix::process::Signal;
pub use server::Port;
pub use sidecar::{
    ANY_PORTS, NEVER_OPENS, NO_SPARES, OPENS_AT_ONCE, PATIENT, Sidecar, is_refusal, json_lines, upstream,
};
pub use tls::Authority;
pub use tunnel::Tunnel;
pub use wire::{Message, chunk};

/// A test waits this long for something that should happen at once, so only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Calls `look` until it returns a value. Panics, naming `what`, if [`PATIENCE`] runs out first.
#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// Returns random bytes, in which a lost, repeated or misplaced piece shows. The same length gives the same bytes.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// Returns the number in an environment variable, such as a seed, or `default` if the variable is not set.
pub fn number_from(variable: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{variable} must be a whole number"));
    std::env::var(variable).map_or(default, parse)
}

/// Raises this process's limit on open files as far as it goes, for a test with hundreds of connections.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

/// Sets a flag when it is dropped, so that a thread that panics still tells the other threads to stop.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
