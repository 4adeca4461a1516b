//! Callers' connections. This module accepts them, speaks HTTP/1.1 or HTTP/2, and hands each request to `call`.

mod h1;
mod h2;
mod limits;
mod listen;
mod permit;
mod socket;

pub use listen::accept;
