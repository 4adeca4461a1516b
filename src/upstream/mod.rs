//! The way to a gateway: opening connections, sending requests on them, and keeping them for the next call.

mod body;
mod cause_log;
mod connect;
mod count;
mod diagnosis;
mod error;
mod framing;
mod gateway;
mod handshakes;
mod http1;
pub mod http2;
mod keeper;
mod lease;
mod pool;
mod resolver;
mod socket;
mod tcp;
mod tls_buffers;
mod tunnel;

pub use body::UpstreamBody;
pub use connect::Version;
pub use count::{open_connections, set_connection_limit};
pub use error::{Broken, BrokenBy, ConnectFailure};
pub use gateway::Upstream;
pub use http1::SendError;
pub use lease::{Lease, LeaseOrigin};
pub use pool::{Http1Lease, Pool};
