//! HTTP/2 frame by frame, for callers and gateways alike. It shares no code with breakerd's own, and does what a test
//! says even where the protocol forbids it.

mod connection;
mod frame;
mod gateway;
mod receive;
mod stream;
mod transport;

pub use connection::Connection;
pub use frame::{Reason, Setting};
pub use gateway::{Http2Gateway, offering};
pub use stream::Stream;
pub use transport::Transport;

/// A GOAWAY with this as its last stream starts a graceful stop, and refuses no stream.
pub const ANY_STREAM: u32 = (1 << 31) - 1;
/// A stream may send this many bytes before its peer gives it credit.
pub const FIRST_WINDOW: usize = 65_535;
