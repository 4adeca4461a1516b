//! Turns the configuration file into checked types. Each of these layers imports only from those before it:
//!
//! 1. `values` reads, checks and shows one value, such as a duration or a URL.
//! 2. `setting` and `file` are the file's shape, which `document` parses and `schema` describes.
//! 3. `resolve` fills in the defaults, compares settings with each other, and builds the types in `resolved`.
//! 4. `source` loads a configuration for the rest of the program, and `show` prints it for `check`.

mod budget;
mod cost;
mod document;
mod file;
mod files;
mod limits;
mod memory;
mod no_secrets;
mod problem;
mod resolve;
mod resolved;
mod schema;
mod setting;
mod show;
mod source;
mod tls;
mod token;
mod values;
mod variables;

pub use budget::Budget;
pub use files::Files;
pub use problem::{ConfigError, closest, toml_key};
pub use resolve::{DEFAULT_ADMIN_LISTEN, DEFAULT_LISTEN};
pub use resolved::{AnswerRule, Config, FleetConfig, PlannedHold, ReconcileConfig, RouteConfig, UpstreamConfig};
pub use schema::schema;
pub use show::{breaker_keys, settings};
pub use source::{Origin, Source, admin_listen_in, admin_token_for, breakers_in, file_if_any};
pub use tls::Tls;
pub use token::{NamedToken, Token};
pub use values::{
    AccessLog, EgressProxy, Protocol, Repeats, Role, Segment, StateDir, Url, WhenMatch, default_state_dir,
    normalized_name, parse_address, parse_reason,
};
