//! What must be true of every response that a caller gets, taken by itself.

use super::processor::Status;
use super::{Call, Ending, Ledger, Protocol, body};
use crate::{Message, grpc};

/// Checks the response to a call, which may be cut off, and returns how the call ended.
pub fn check_response(ledger: &Ledger, call: usize, response: Message) -> Ending {
    let call = ledger.call(call);
    match response.header("breakerd-error") {
        Some(code) => check_error(ledger, &call, code, &response),
        None => check_relayed(ledger, &call, response),
    }
}

fn check_error(ledger: &Ledger, call: &Call, code: &str, error: &Message) -> Ending {
    if !error.whole {
        ledger.count("error was cut off");
        return Ending::Cut;
    }
    let order = &call.order;
    let case = (call.number, error);
    ledger.count(format!("{} error: {code}", order.gateway));
    let is_not_sent = error.header("breakerd-delivery") == Some("not_sent");
    if order.protocol == Protocol::Grpc {
        ledger.count(format!("gRPC error: {}", if is_not_sent { "not_sent" } else { "unknown" }));
        let is_trailers_only = error.status() == 200 && error.body.is_empty();
        ledger.require(is_trailers_only && grpc::status(error) > Some(0), "an error was not in gRPC's form", case);
        ledger.require(is_not_sent || forbids_a_retry(error), "a gRPC client may repeat an unknown call", case);
    } else {
        let route = order.route.name_at(order.gateway);
        ledger.require(error.json()["route"] == route, "an error went to the wrong call", case);
        ledger.require((code == "duplicate") == (error.status() == 409), "409 and `duplicate` went apart", case);
    }
    Ending::Error { code: code.to_owned(), is_not_sent }
}

fn check_relayed(ledger: &Ledger, call: &Call, mut message: Message) -> Ending {
    let order = &call.order;
    let mut status = Status::Http(message.status());
    if order.protocol == Protocol::Grpc {
        let has_broken = message.trailer("breakerd-error").is_some();
        if has_broken {
            ledger.count("gRPC error: in trailers");
            let case = (call.number, &message);
            ledger.require(forbids_a_retry(&message), "a gRPC client may repeat an unknown call", case);
        }
        status = grpc::status(&message).map_or(status, Status::Grpc);
        message.whole &= grpc::status(&message).is_some() && !has_broken;
        message.body.drain(..message.body.len().min(grpc::framed("").len()));
    }
    let case = (call.number, &message);
    let number = |name| message.header(name).and_then(|value| value.parse::<usize>().ok());
    let is_its_own = number("call") == Some(call.number) && message.body == body(call.number, message.body.len());
    ledger.require(is_its_own, "a response went to the wrong call", case);
    let verdicts = [message.header("breakerd-delivery"), message.trailer("breakerd-delivery")];
    ledger.require(!verdicts.contains(&Some("not_sent")), "a gateway's response said not_sent", case);
    if !message.whole {
        let framing = if message.header("content-length").is_some() { "by length" } else { "with no length" };
        ledger.count(format!("{} response: visibly cut, {framing}", order.gateway));
        return Ending::Cut;
    }
    let is_whole = message.header("will-be-cut") == Some("false") && number("whole-length") == Some(message.body.len());
    ledger.require(is_whole, "a cut response looked whole", case);
    ledger.count(format!("{} response: {}xx", order.gateway, message.status() / 100));
    ledger.count(format!("{} responded to a {:?} caller", order.gateway, order.protocol));
    let response = number("arrival").and_then(|index| call.arrivals.get(index)?.response);
    ledger.require(response.is_some_and(|response| response.status == status), "a status changed on the way", case);
    let says_unknown = verdicts.contains(&Some("unknown"));
    response.map_or(Ending::Cut, |response| Ending::Relayed { response, says_unknown })
}

/// Returns whether a gRPC error has a status and a pushback after which a client library won't repeat the call.
fn forbids_a_retry(error: &Message) -> bool {
    matches!(grpc::status(error), Some(2 | 4)) && grpc::trailer(error, "grpc-retry-pushback-ms") == Some("-1")
}
