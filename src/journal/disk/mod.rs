//! The journal's folder: the format of its files, the thread that writes them, and how calls wait for that thread.

mod commit;
mod folder;
mod format;
mod format1;
mod health;
mod writer;

pub use commit::Committer;
pub use folder::{Folder, OpenError};
pub use format::append_record;
pub use format1::{fuzz_records, upgrade};
pub use health::Disk;
pub use writer::start_writer;
#[cfg(test)]
pub use {folder::Condition, format::first_line, format::read_records};
