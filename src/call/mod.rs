//! One call, from the caller's request to its response, on whichever kind of connection it came.
//!
//! Start with `phases.rs`, which shows the whole of a call in one function.

mod admit;
mod attempt;
mod checks;
mod error;
mod grpc;
mod hold;
mod identify;
mod idle;
mod key_created;
mod phases;
mod proxy;
mod rate_limit;
mod request;
mod request_body;
mod respond;
mod response_body;
mod routing;
mod send;
mod signals;
mod state;
mod write_ahead;

pub use error::ErrorKind;
pub use grpc::fuzz_grpc;
pub use idle::{IdleEntry, IdleKind};
pub use phases::serve;
pub use proxy::Proxy;
pub use request_body::RequestBody;
pub use respond::refuse_unparsed;
pub use response_body::{ResponseBody, detach};
pub use signals::{Signal, Signals};
pub use state::{Caller, UnconfirmedCall};
