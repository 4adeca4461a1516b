//! Audits what was sent to the gateway, and what callers were told about that.

use super::{Audit, Promise};
use crate::payments::routes::SHORT_LIFETIME;
use crate::payments::{Call, Ending};

/// Checks the calls that share one key, which are in the order in which they began.
pub fn check(audit: &mut Audit, same_key: &[&Call]) {
    for (index, call) in same_key.iter().enumerate() {
        audit.count(format!("result: {}", call.ending));
        if call.arrivals.len() > 1 && !call.order.may_be_resent() {
            audit.breach(Promise::NoResendWithoutOptIn, call, None, same_key);
        }
        let is_refused =
            call.ending.is_refusal() || matches!(call.ending, Ending::RequestUnfinished | Ending::StreamRefused);
        if is_refused && !call.arrivals.is_empty() {
            audit.breach(Promise::RefusedRequestIsNotSent, call, None, same_key);
        }
        check_refusal(audit, call, same_key);
        if call.order.route.refuses_repeats && call.order.is_write() {
            let mut earlier = same_key[..index].iter().filter(|earlier| earlier.order.variant == call.order.variant);
            match earlier.find(|earlier| earlier.was_taken_in()) {
                Some(first) if call.was_taken_in() => {
                    audit.breach(Promise::RefuseRouteSendsOnce, call, Some(first), same_key);
                }
                Some(_) => audit.count(format!("repeat on a route that refuses them: {}", call.ending)),
                None => {}
            }
        }
    }
}

/// Checks that an error tells the truth about the other calls with its key.
fn check_refusal(audit: &mut Audit, call: &Call, same_key: &[&Call]) {
    let Ending::Error { code, is_not_sent } = &call.ending else { return };
    let had_arrived = |earlier: &&&Call| earlier.arrivals.iter().any(|arrival| arrival.at < call.began);
    let delivered: Vec<_> = same_key.iter().filter(had_arrived).collect();
    if !delivered.is_empty() && call.ending.is_refusal() {
        audit.count("refusal of a key that had arrived");
        if delivered.iter().all(|earlier| earlier.replica != call.replica) {
            audit.count(format!("repeat of another replica's key: {code}"));
        }
    }
    if *is_not_sent {
        for earlier in delivered {
            audit.breach(Promise::NotSentCountsEarlierCalls, call, Some(earlier), same_key);
        }
    }
    if code == "duplicate" {
        let route = call.order.route;
        let is_repeat = same_key.iter().any(|other| other.number != call.number && other.began < call.ended);
        if !is_repeat || !(route.refuses_repeats || route.key_lifetime == Some(SHORT_LIFETIME)) {
            audit.breach(Promise::DuplicateIsARepeat, call, None, same_key);
        }
    }
}
