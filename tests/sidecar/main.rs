//! Drives the built binary over real sockets, as a service, a gateway and an operator would.

#![allow(clippy::unwrap_used, reason = "in a test's helper, a panic is the report")]

mod admin;
mod answers;
mod breaker;
mod callers;
mod command_line;
mod config;
mod demo;
mod errors;
mod pool;
mod requests;
mod routing;
mod simulate;
mod streaming;
mod support;
mod tls;
