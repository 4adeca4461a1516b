//! The handlers that find doubts, resolve and correct them, and release keys.

mod list;
mod release;
mod resolve;
mod sheet;

pub use list::{DoubtList, list, one};
pub use release::{ReleasedKey, release};
pub use resolve::{MOST_AT_ONCE, ResolveMany, ResolvedMany, Target, resolve_many, resolve_one};
pub use sheet::{cell, csv_header, csv_rows, is_control};
