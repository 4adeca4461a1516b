//! Reads format 1. Its records are a subset of format 2's, so only the few whose meaning has changed are translated.

use super::format::{append_frame, first_line, read_records};
use crate::journal::clock::Now;
use crate::journal::doubt::{Doubt, Outcome, Resolution};
use crate::journal::encoding::{decode, encode};
use crate::journal::record::{Ending, Event};
use crate::journal::state::{Limits, Snapshot, State, WriteState};
use crate::journal::write::Write;

/// Returns the events that do to `state` what this event did in the release that wrote it.
pub fn upgrade(event: Event, state: &State) -> Vec<Event> {
    match event {
        Event::DoubtedInFormat1(write, grounds) => {
            decode(&encode(&write)).map(|write| Event::Doubted(Doubt::new(write, grounds))).into_iter().collect()
        }
        // Format 1 also said "made" of a doubt that had expired or was dropped, so that word proves nothing.
        Event::ResolvedInFormat1 { id, at, was_made } => {
            let outcome = if was_made { Outcome::Other } else { Outcome::NotMade };
            vec![Event::Resolved { id, resolution: Resolution::new(outcome, at), at }]
        }
        Event::Ended { id, at, ending: Ending::InDoubt(grounds) } => match state.in_flight.get(&id) {
            Some(flight) if !flight.is_resolved => vec![Event::Doubted(Doubt::new(flight.write.clone(), grounds))],
            _ => vec![Event::Ended { id, at, ending: Ending::Answered { status: grounds.status, frees_key: false } }],
        },
        Event::Ended { id, at, ending: Ending::AnsweredInFormat1 { status, is_final } } => {
            let repeat = state.in_flight.get(&id).filter(|_| is_final);
            let ending = Ending::Answered { status: Some(status), frees_key: matches!(status, 401 | 403 | 429) };
            let resolutions = repeat.into_iter().flat_map(|repeat| resolutions_by(&repeat.write, at, state));
            resolutions.chain([Event::Ended { id, at, ending }]).collect()
        }
        event => vec![event],
    }
}

/// Format 1 has no record of the doubts that a final response ended. Without its rule they would return to the list.
fn resolutions_by(repeat: &Write, at: u64, state: &State) -> impl Iterator<Item = Event> {
    let payment =
        |write: &Write| (write.keys.first().copied(), write.upstream, write.route.clone(), write.tenant.clone());
    let others = repeat.keys.iter().take(1).flat_map(|&key| state.others_with_key(key, repeat, true));
    let earlier = others.filter(|other| other.write.id < repeat.id && repeat.claim.or(other.write.claim).is_none());
    earlier.filter(move |other| payment(&other.write) == payment(repeat)).map(move |other| match other.original.state {
        WriteState::InFlight => Event::FlightResolved { id: other.write.id },
        _ => Event::Resolved { id: other.write.id, resolution: Resolution::new(Outcome::Other, at), at },
    })
}

/// Reads any bytes as a file of either format, and then as the payloads of whole records, each after one byte of length.
/// It applies the events to a state, and panics if a snapshot of that state has other doubts.
#[doc(hidden)]
pub fn fuzz_records(bytes: &[u8]) {
    let mut framed = first_line().into_bytes();
    let mut rest = bytes;
    while let Some((&length, tail)) = rest.split_first() {
        let payload;
        (payload, rest) = tail.split_at(tail.len().min(length.into()));
        append_frame(&mut framed, |file| file.extend_from_slice(payload));
    }
    let [mut state, mut copy] = [(); 2].map(|()| State::new(Limits::new(60_000, 1 << 20)));
    for file in [bytes, &framed] {
        let _ = read_records(file, |event| upgrade(event, &state).into_iter().for_each(|event| state.apply(event)));
    }
    state.expire(Now { steady: 1 << 41, shared: 1 << 41 });
    for event in Snapshot::begin(&state).events(|| &state) {
        copy.apply(event);
    }
    assert!(copy.doubts.len() <= state.doubts.len() && copy.doubts.bytes() <= 2 * state.doubts.bytes());
}
