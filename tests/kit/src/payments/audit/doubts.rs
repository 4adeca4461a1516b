//! Audits the list of doubts.
//!
//! Repeats of one write may share a row, so the audit asks only whether an order is listed. The ledger can't show what
//! breakerd knew at each instant, so the audit uses two bounds. An order must be listed if it was certainly in doubt
//! and no repeat can have resolved it. It must not be listed if a repeat certainly resolved all its possible doubts.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Audit, Promise};
use crate::payments::order::Variant;
use crate::payments::processor::{Response, Status};
use crate::payments::{Call, Ending};

/// The audit counts orders under these two names, and again with `, yet listed` if they are on the list.
pub const NEVER_IN_DOUBT: &str = "orders that were never in doubt";
pub const RESOLVABLE: &str = "orders whose doubts a repeat should have resolved";

/// breakerd has recorded a call's outcome this long after it responded, even on a busy machine.
const RECORDING_TIME: Duration = Duration::from_millis(500);
/// breakerd's clock for a key's age may differ from the ledger's by this much.
const CLOCK_SLACK: Duration = Duration::from_millis(20);

/// Checks the calls that share one key. `listed` has the references of the orders on the list of doubts.
pub fn check(audit: &mut Audit, same_key: &[&Call], listed: &HashSet<String>) {
    for variant in [Variant::Original].into_iter().chain(Variant::OTHERS) {
        let calls: Vec<_> = same_key.iter().copied().filter(|call| call.order.variant == variant).collect();
        let Some(first) = calls.first() else { continue };
        let is_listed = listed.contains(&first.order.reference());
        for call in calls.iter().filter(|call| is_certainly_in_doubt(call)) {
            if hides_a_booking(call) && matches!(call.ending, Ending::Relayed { says_unknown: false, .. }) {
                audit.breach(Promise::HiddenBookingIsMarked, call, None, same_key);
            }
            if calls.iter().any(|repeat| may_resolve(repeat, call)) {
                if !is_listed && is_resolved_only_by_another_booking(call, &calls) {
                    audit.count(format!("resolved by the replay of a second booking, on {}", call.order.route.name));
                }
                continue;
            }
            check_late_repeats(audit, call, &calls, same_key);
            if is_listed {
                count_listed_cases(audit, call, same_key);
            } else {
                audit.breach(Promise::DoubtIsListed, call, None, same_key);
            }
        }
        check_nothing_else_is_listed(audit, &calls, is_listed, same_key);
    }
}

fn bookings(calls: &[&Call]) -> usize {
    calls.iter().flat_map(|call| call.responses()).filter(|response| response.has_booked).count()
}

/// Returns whether the manual puts this call in doubt, whatever breakerd saw of its caller.
fn is_certainly_in_doubt(call: &Call) -> bool {
    let has_booked = bookings(&[call]) > 0;
    call.order.is_write()
        && match &call.ending {
            Ending::RequestUnfinished | Ending::StreamRefused => has_booked,
            Ending::Cut => call.was_taken_in(),
            Ending::Unread => has_booked && call.responses().all(Response::leaves_doubt),
            Ending::Error { .. } => has_booked || !call.ending.is_refusal(),
            Ending::Relayed { response, says_unknown } => {
                *says_unknown || response.leaves_doubt() || hides_a_booking(call)
            }
        }
}

/// Returns whether one attempt booked a payment, and the caller got a resend's response that doesn't show it.
fn hides_a_booking(call: &Call) -> bool {
    matches!(&call.ending, Ending::Relayed { response, .. }
        if !response.is_final() && !response.leaves_doubt() && !response.has_booked && bookings(&[call]) > 0)
}

/// Returns whether breakerd can have had a reason to put this call in doubt.
fn may_be_in_doubt(call: &Call) -> bool {
    let is_plainly_answered = matches!(call.ending, Ending::Relayed { .. }) && !call.has_left;
    let is_unchecked = matches!(&call.ending, Ending::Error { code, .. } if code == "key_unchecked");
    is_certainly_in_doubt(call)
        || call.order.is_write() && !is_plainly_answered && (is_unchecked || !call.ending.is_refusal())
}

/// Returns a time by which breakerd had begun the call's first attempt.
fn sent_by(call: &Call) -> Instant {
    call.arrivals.first().map_or(call.ended, |arrival| arrival.at)
}

/// Returns a time by which breakerd had recorded the call's outcome. It goes on with a call whose caller has left.
fn recorded_by(call: &Call) -> Instant {
    call.ended + RECORDING_TIME * if call.has_left { 3 } else { 1 }
}

/// Returns the responses to `repeat` that its caller may have received, and that came after the write in doubt.
fn later_responses<'a>(repeat: &'a Call, doubt: &Call) -> Vec<&'a Response> {
    let mut responses = match &repeat.ending {
        Ending::Relayed { response, .. } => vec![response],
        Ending::Unread => repeat.responses().collect(),
        _ => Vec::new(),
    };
    // A frozen gateway can book a request after its call has ended, and even after the repeat's response.
    let booking = doubt.responses().filter(|response| response.has_booked).last();
    let since = booking.map_or(doubt.began, |booking| booking.decided_at.min(doubt.ended));
    responses.retain(|response| repeat.number != doubt.number && response.decided_at > since);
    responses
}

/// Returns whether the response shows that the gateway still knew the key of the write in doubt.
fn shows_key_was_known(response: &Response, doubt: &Call) -> bool {
    let age = response.decided_at.saturating_duration_since(sent_by(doubt));
    response.is_marked_as_replay || doubt.order.route.assumed_lifetime().is_some_and(|lifetime| age < lifetime)
}

/// Returns whether the manual may allow `repeat`, which is a call of the same order, to resolve the doubt.
fn may_resolve(repeat: &Call, doubt: &Call) -> bool {
    later_responses(repeat, doubt).iter().any(|response| response.is_final() && shows_key_was_known(response, doubt))
}

/// Returns whether the gateway booked the order again before any repeat could resolve the doubt. The manual lets a
/// replay resolve it all the same, although a gateway that had forgotten the key replays only the second booking.
fn is_resolved_only_by_another_booking(doubt: &Call, calls: &[&Call]) -> bool {
    let Some(own) = doubt.responses().find(|response| response.has_booked) else { return false };
    let bookings = calls.iter().flat_map(|call| call.responses()).filter(|response| response.has_booked);
    let Some(next) = bookings.map(|booking| booking.decided_at).filter(|&time| time > own.decided_at).min() else {
        return false;
    };
    let mut responses = calls.iter().flat_map(|repeat| later_responses(repeat, doubt));
    !responses.any(|response| response.decided_at < next && response.is_final())
}

/// Checks that no repeat of an unresolved doubt was sent after the upstream's `key_lifetime` had passed.
fn check_late_repeats(audit: &mut Audit, doubt: &Call, calls: &[&Call], same_key: &[&Call]) {
    let Some(lifetime) = doubt.order.route.key_lifetime else { return };
    let too_late = recorded_by(doubt).max(sent_by(doubt) + lifetime + CLOCK_SLACK);
    for repeat in calls.iter().filter(|repeat| repeat.began > too_late) {
        let is_sent = matches!(repeat.ending, Ending::Error { .. }) && !repeat.ending.is_refusal();
        if repeat.arrivals.is_empty() && !is_sent {
            audit.count_by_protocol(repeat, &format!("repeat past key_lifetime: {}", repeat.ending));
        } else {
            audit.breach(Promise::LateRepeatIsRefused, repeat, Some(doubt), same_key);
        }
    }
}

/// Counts how this doubt arose, and each later response that could have erased it, so that a test can require them.
fn count_listed_cases(audit: &mut Audit, doubt: &Call, same_key: &[&Call]) {
    let route = doubt.order.route;
    audit.count(format!("listed: after {}", doubt.ending));
    match &doubt.ending {
        Ending::Relayed { .. } if hides_a_booking(doubt) => {
            audit.count("listed: after a resend whose response is not final");
        }
        Ending::Relayed { response, .. } if route.fails_only_on_503 && response.status == Status::Http(500) => {
            audit.count("listed: after a 500 that failure_statuses leaves out");
        }
        Ending::Cut | Ending::Error { .. } if bookings(&[doubt]) > 0 => {
            audit.count_by_protocol(doubt, "listed: a booking whose response was lost");
        }
        _ => {}
    }
    for later in same_key.iter().filter(|later| !later.has_left) {
        let is_same_order = later.order.variant == doubt.order.variant;
        for response in later_responses(later, doubt).into_iter().filter(|response| !response.leaves_doubt()) {
            match (is_same_order, response.is_final(), shows_key_was_known(response, doubt)) {
                (false, true, true) if doubt.order.variant == Variant::Original => {
                    audit.count_by_protocol(doubt, "listed: despite a final response to another operation");
                    audit.count(format!("listed: despite a final response with another {:?}", later.order.variant));
                }
                (true, true, false) => {
                    audit.count_by_protocol(doubt, "listed: despite a fresh final response");
                    audit.count(format!("listed: despite a fresh final response on {}", route.name));
                }
                (true, false, true) => {
                    audit.count_by_protocol(doubt, "listed: despite a response that is not final");
                    audit.count(format!("listed: despite a later {}", response.status));
                }
                _ => {}
            }
        }
    }
}

/// Checks that one order, whose calls are `calls`, is not listed without a reason.
fn check_nothing_else_is_listed(audit: &mut Audit, calls: &[&Call], is_listed: bool, same_key: &[&Call]) {
    let doubts: Vec<_> = calls.iter().copied().filter(|call| may_be_in_doubt(call)).collect();
    let Some(first) = doubts.first() else {
        audit.count(NEVER_IN_DOUBT);
        if is_listed {
            audit.count(format!("{NEVER_IN_DOUBT}, yet listed"));
            audit.breach(Promise::NothingElseIsListed, calls[0], None, same_key);
        }
        return;
    };
    // If a caller left, breakerd may still be busy with its call when the repeat comes.
    let is_after =
        |repeat: &Call, doubt: &Call| repeat.began > if doubt.has_left { recorded_by(doubt) } else { doubt.ended };
    let last_resolution = calls.iter().rev().find_map(|repeat| Some((repeat, resolution(repeat, first)?)));
    let Some((repeat, how)) = last_resolution.filter(|(repeat, _)| doubts.iter().all(|doubt| is_after(repeat, doubt)))
    else {
        return;
    };
    audit.count(RESOLVABLE);
    if is_listed {
        audit.count(format!("{RESOLVABLE}, yet listed"));
        // A repeat that comes at once may race with the recording of the doubt. One that comes later has no excuse.
        if doubts.iter().all(|doubt| repeat.began > recorded_by(doubt)) {
            audit.breach(Promise::NothingElseIsListed, repeat, Some(first), same_key);
        }
    } else if doubts.iter().any(|doubt| is_certainly_in_doubt(doubt)) {
        audit.count_by_protocol(repeat, how);
    }
}

/// Returns why `repeat` certainly resolves doubts that began with the call `first`, or `None` if it may not.
fn resolution(repeat: &Call, first: &Call) -> Option<&'static str> {
    let Ending::Relayed { response, says_unknown: false } = &repeat.ending else { return None };
    if repeat.has_left || !response.is_final() {
        return None;
    }
    if response.is_marked_as_replay {
        return Some("resolved: by a replay");
    }
    let route = repeat.order.route;
    let is_in_time = repeat.ended + RECORDING_TIME < first.began + route.assumed_lifetime()?;
    let is_stated = route.key_lifetime.is_some();
    is_in_time.then_some(if is_stated {
        "resolved: within key_lifetime"
    } else {
        "resolved: within the hour that resends assume"
    })
}
