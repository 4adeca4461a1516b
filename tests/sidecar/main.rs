//! Drives the built binary over real sockets, as a service, a gateway and an operator would.

#![allow(clippy::unwrap_used, reason = "in a test's helper, a panic is the report")]

mod admin;
mod answer_rules;
mod answers;
mod attempts;
mod auto;
mod blame;
mod breaker;
mod callers;
mod chaos;
mod client_certificates;
mod command_line;
mod config;
mod controls;
mod demo;
mod egress;
mod errors;
mod events;
mod fleet;
mod grpc;
mod guards;
mod hangs;
mod history;
mod http2;
mod init;
mod journal;
mod late_bytes;
mod limits;
mod logs;
mod memory;
mod network;
mod outcomes;
mod pauses;
mod pool;
mod pool_hygiene;
mod privacy;
mod rate_limits;
mod reconcile;
mod reload;
mod requests;
mod resends;
mod routing;
mod sent_before;
mod shadow;
mod simulate;
mod status;
mod stopping;
mod streaming;
mod tls;
mod traces;
mod tune;
mod usage;
mod waiting;
mod workers;

use test_kit as support;
