//! The kinds of value that a setting can have. Nothing here knows where in the file a value stands.

mod choices;
mod field;
mod fleet_url;
mod header_names;
mod kind;
mod numbers;
mod paths;
mod pattern;
mod statuses;
mod text;
mod url;
mod when;

pub use choices::{Protocol, Repeats, Role};
pub use field::{FieldName, FieldNames, Literal, Test};
pub use fleet_url::{FLEET_URL_VARIABLE, FleetUrl};
pub use header_names::is_on_every_call;
pub use kind::{Kind, List, OrAuto, OrOff, normalized_name, or_variable};
pub use numbers::{Count, Delay, Period, Share, Size};
pub use paths::{AccessLog, StateDir, default_state_dir};
pub use pattern::{Pattern, Segment};
pub use statuses::StatusRange;
pub use text::{FleetName, KeyHeader, Name, Password, Reason, parse_address, parse_reason};
pub use url::{EgressProxy, HandlerUrl, Url};
pub use when::{When, WhenMatch};
