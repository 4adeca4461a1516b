//! All that may be told about a call.

use crate::policy::Moment;
use crate::policy::code::Code;
use crate::policy::outcome::Outcome;

#[derive(Debug)]
pub struct Record {
    pub started: Moment,
    /// `None` where the caller left before there was a response.
    pub status: Option<u16>,
    pub outcome: Outcome,
    pub attempts: u32,
    pub error: Option<Code>,
}

impl Record {
    pub fn new(started: Moment) -> Self {
        Self { started, status: None, outcome: Outcome::Ignored, attempts: 0, error: None }
    }
}
