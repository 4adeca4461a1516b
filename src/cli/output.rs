//! What the commands print: lines, tables and failures.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::Range;

use comfy_table::{CellAlignment, Row, Table, presets};

use crate::app::StartError;
use crate::config::ConfigError;

/// The reason that a command failed, and the status that the process then exits with.
pub struct Failure {
    pub status: u8,
    /// This is empty if the log has already said it.
    pub message: String,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self { status: 1, message: message.to_string() }
    }

    /// Returns a failure that bad arguments or a bad configuration caused.
    pub fn usage(message: impl Display) -> Self {
        Self { status: 2, message: message.to_string() }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(error)
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::usage(error)
    }
}

impl From<StartError> for Failure {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Config(error) => error.into(),
            StartError::System(error) => error.into(),
        }
    }
}

/// Prints a line. A closed pipe, as `head` leaves behind, is not a failure.
pub fn say(text: impl Display) -> Result<(), Failure> {
    // Standard output alone would make a system call for each line, and `check` may print 300,000.
    let mut out = io::BufWriter::new(io::stdout().lock());
    match writeln!(out, "{text}").and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Lays out a table without borders. The columns in `numbers` are aligned to the right.
pub fn plain_table(header: impl Into<Row>, rows: impl Iterator<Item: Into<Row>>, numbers: Range<usize>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if numbers.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
