//! A doubt as people and the service's handler see it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::doubt::{Check, Doubt, Grounds, Outcome, Resolution};
use super::list::DoubtState;
use super::state::Row;
use crate::clock::format_millis;
use crate::key::{Id, KeyHash, TraceId};
use crate::policy::outcome::Cause;
use crate::policy::reconcile::CheckResult;

/// A resolution's note has at most this many characters.
pub const MAX_NOTE_CHARS: usize = 500;
/// A reference or a tenant is shortened to this many characters, because it is stored and logged in clear.
pub const MAX_REFERENCE_CHARS: usize = 128;

/// Returns a text with at most this many characters. If it had more, it ends with an ellipsis.
pub fn shortened(text: &str, most: usize) -> Arc<str> {
    if text.chars().nth(most).is_some() {
        text.chars().take(most - 1).chain(['…']).collect::<String>().into()
    } else {
        text.into()
    }
}

/// One row of the list, which covers all the attempts at one payment that are or were in doubt.
#[derive(Serialize, Deserialize)]
pub struct ListedDoubt {
    pub id: Id,
    pub time: String,
    pub route: Arc<str>,
    pub replica: Arc<str>,
    pub method: String,
    pub cause: Cause,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_hash: Option<KeyHash>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<TraceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream_request_id: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// This counts the row's attempts, of which the fields above describe the first.
    /// It is `None` in a list from the previous release, which didn't count them.
    pub attempts: Option<u64>,
    /// Only a row with several attempts has this field and the next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_ended: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub got_2xx: Option<bool>,
    #[serde(default)]
    pub state: DoubtState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_check: Option<ListedCheck>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resolution: Option<ListedResolution>,
    /// The handler has yet to take the resolution.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_delivery: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ListedCheck {
    pub time: String,
    pub result: CheckResult,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<Arc<str>>,
    pub count: u32,
    /// The next POST is due at this time, if there is to be one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ListedResolution {
    pub outcome: Outcome,
    pub by: Option<Arc<str>>,
    pub note: Option<Arc<str>>,
    pub time: String,
    /// The resolution that stands has the earlier ones here, oldest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaced: Option<Vec<ListedResolution>>,
}

impl From<&Row> for ListedDoubt {
    fn from(row: &Row) -> Self {
        let Doubt { write, grounds: Grounds { cause, status, upstream_request_id }, .. } = &row.first;
        let attempts = row.attempts();
        let resolution = ListedResolution::of(&row.first);
        let awaits_delivery = row.first.awaits_delivery();
        let has_next = (resolution.is_none() || awaits_delivery) && row.first.current_check().is_some();
        let listed_check = |Check { time, next, result, note, count, .. }: &Check| ListedCheck {
            time: format_millis(*time),
            result: *result,
            note: note.clone(),
            count: *count,
            next: has_next.then(|| format_millis(*next)),
        };
        Self {
            id: write.id,
            time: format_millis(row.first.first_attempt().millis()),
            route: write.route.clone(),
            replica: write.replica.clone(),
            method: write.method.to_string(),
            cause: *cause,
            key_hash: write.keys.first().copied(),
            reference: write.reference.clone(),
            tenant: write.tenant.clone(),
            trace_id: write.trace_id,
            upstream_request_id: upstream_request_id.clone(),
            status: *status,
            attempts: Some(attempts),
            last_ended: (attempts > 1).then(|| format_millis(row.last_ended())),
            got_2xx: (attempts > 1).then(|| row.got_2xx()),
            state: if resolution.is_some() { DoubtState::Resolved } else { DoubtState::Open },
            last_check: row.first.follow_up.last_check.as_ref().map(listed_check),
            resolution,
            awaits_delivery,
        }
    }
}

impl ListedResolution {
    /// Returns the resolution that stands, with those that it replaced.
    pub fn of(doubt: &Doubt) -> Option<Self> {
        let listed = |Resolution { outcome, time, by, note }: &Resolution| Self {
            outcome: *outcome,
            by: by.clone(),
            note: note.clone(),
            time: format_millis(*time),
            replaced: None,
        };
        let (last, earlier) = doubt.resolutions.split_last()?;
        Some(Self { replaced: Some(earlier.iter().map(listed).collect()), ..listed(last) })
    }
}
