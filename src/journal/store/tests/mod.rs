mod bounds;

use std::fs;

use tempfile::TempDir;

use super::entry::Member;
use super::folder::Condition;
use super::scan::Snapshot;
use super::*;
use crate::key::{Claim, KeyHash, TraceId};
use crate::policy::generations::Loss;

const HOUR: u64 = 3_600_000;
/// 2027-01-01.
const THEN: u64 = 1_798_761_600_000;

const MIB: usize = 1 << 20;

fn limits(max_memory: usize) -> Limits {
    Limits::new(Duration::from_millis(HOUR), max_memory)
}

fn snapshot(state: &State) -> Vec<Event> {
    Snapshot::begin(state).events(|| state).collect()
}

fn write(number: u64, at: u64) -> Arc<Write> {
    let key = format!("order-{number}");
    Arc::new(Write {
        id: Id::new(at, number),
        route: "cobrança".into(),
        upstream: KeyHash(7),
        replica: "pod-1:8480".into(),
        method: "POST".into(),
        keys: vec![KeyHash::of(key.as_bytes())],
        claim: Some(Claim::of([key.as_bytes()])),
        reference: Some(key.into()),
        tenant: Some("acct_1".into()),
        trace_id: Some(TraceId(u128::MAX - 1)),
    })
}

fn repeat(of: u64, at: u64) -> Write {
    Write { id: Id::new(at, 1 << 40), ..(*write(of, at)).clone() }
}

fn answer(state: &mut State, write: Arc<Write>) {
    let (id, at) = (write.id, write.id.millis());
    state.apply(Event::Began(write));
    state.apply(Event::Ended { id, at, ending: Ending::Answered { status: 200, is_final: true } });
}

/// Every kind of event, ending and cause in format 1. The sample holds these, so they never change.
fn history() -> Vec<Event> {
    use Cause::*;
    let id = |number| Id::new(THEN, number);
    let causes = [
        Timeout,
        ConnectionLost,
        BadResponse,
        Failure,
        KeyInUse,
        ResendRefused,
        CallerLeft,
        SidecarDied,
        ReplicaLost,
        Other,
    ];
    let grounds = |cause| Grounds { cause, status: Some(500), upstream_request_id: Some("req_1".into()) };
    let mut events: Vec<_> = (1..=4).map(|number| Event::Began(write(number, THEN))).collect();
    events.extend([
        Event::Ended { id: id(1), at: THEN, ending: Ending::NotSent },
        Event::Ended { id: id(2), at: THEN, ending: Ending::Answered { status: 201, is_final: true } },
        Event::Ended { id: id(3), at: THEN, ending: Ending::InDoubt(Timeout.into()) },
        Event::Settled { id: id(4) },
    ]);
    events.extend(
        (10..)
            .zip(causes)
            .map(|(number, cause)| Event::Doubted(Doubt { write: write(number, THEN), grounds: grounds(cause) })),
    );
    events.extend([
        Event::Resolved { id: id(10), at: THEN, was_made: false },
        Event::Overridden(Override {
            id: id(5),
            route: "cobrança".into(),
            upstream: KeyHash(7),
            open: Some(true),
            until: Some(THEN + HOUR),
            reason: Some("night".into()),
            is_local: false,
        }),
        Event::Roster { fleet: "shop".into(), epoch: "e1".into() },
        Event::Member(Member { id: id(6), name: "pod-2:8480".into(), left: Some(THEN) }),
        Event::keys(THEN, write(7, THEN).keys.iter().map(|key| key.0)),
        Event::Claimed { at: THEN, claim: Claim(8), time: THEN, status: Some(402) },
        Event::Forgot { keys: Loss { until: THEN, accepted: 0 }, claims: Loss { until: THEN, accepted: THEN } },
        Event::Gap { until: THEN + 1 },
    ]);
    events
}

fn state_of(events: impl IntoIterator<Item = Event>) -> State {
    let mut state = State::new(limits(128 * MIB));
    events.into_iter().for_each(|event| state.apply(event));
    state
}

/// A file, and where each of its records ends.
fn file_of(events: &[Event]) -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut ends) = (format::first_line().into_bytes(), Vec::new());
    for event in events {
        format::encode(event, &mut bytes);
        ends.push(bytes.len());
    }
    (bytes, ends)
}

fn open(path: &Path) -> (Folder, Vec<Event>, Option<&'static str>) {
    let mut events = Vec::new();
    let opened = Folder::open(path, Id(1), |event| events.push(event));
    let (folder, found) = opened.unwrap_or_else(|error| panic!("{error}"));
    (folder, events, found.gap)
}

fn folder_left(condition: Condition) -> TempDir {
    let path = TempDir::new().unwrap();
    open(path.path()).0.set_condition(condition).unwrap();
    path
}

#[test]
fn a_log_cut_or_zero_filled_at_any_byte_opens_with_all_before_it() {
    let events = history();
    let (whole, ends) = file_of(&events);
    for length in 0..=whole.len() {
        for size in [length, whole.len(), whole.len() + 100] {
            let mut bytes = whole[..length].to_vec();
            bytes.resize(size, 0);
            let mut found = Vec::new();
            let damage = format::read(&bytes[..], |event| found.push(event)).unwrap();
            let intact = ends.iter().filter(|&&end| bytes.get(..end) == Some(&whole[..end])).count();
            assert_eq!(found, events[..intact], "{length} of {size}");
            let is_between_records = [0, format::first_line().len()].contains(&size) || ends.contains(&size);
            assert_eq!(damage.is_none(), is_between_records && whole.starts_with(&bytes), "{length} of {size}");
        }
    }
}

#[test]
fn a_changed_byte_costs_only_its_own_record() {
    let events = history();
    let (whole, ends) = file_of(&events);
    for place in format::first_line().len()..whole.len() {
        let (mut bytes, mut expected, mut found) = (whole.clone(), events.clone(), Vec::new());
        bytes[place] ^= 0x10;
        expected.remove(ends.partition_point(|&end| end <= place));
        assert!(format::read(&bytes[..], |event| found.push(event)).unwrap().is_some());
        assert_eq!(found, expected, "{place}");
    }
}

#[test]
fn a_snapshot_that_is_cut_even_between_records_or_missing_is_a_gap() {
    let path = folder_left(Condition::Stopped);
    let (whole, ends) = file_of(&snapshot(&state_of(history())));
    fs::write(path.path().join("log-00000002"), format::first_line()).unwrap();
    assert_eq!(open(path.path()).2, Some("a file is missing"));
    for length in [0, 5].into_iter().chain(ends) {
        fs::write(path.path().join("snapshot-00000002"), &whole[..length]).unwrap();
        assert_eq!(open(path.path()).2.is_none(), length == whole.len(), "{length}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_write_that_a_kill_ended_between_two_pages_is_no_gap() {
    let events: Vec<_> = (0..12_000).map(|number| Event::Began(write(number, THEN))).collect();
    let (whole, ends) = file_of(&events);
    // Past the first block that is read.
    let page = (1 << 20) + 4096;
    assert!(!ends.contains(&page));
    for (condition, length, has_gap) in
        [(Condition::Running, page, false), (Condition::Running, page - 1, true), (Condition::Stopped, page, true)]
    {
        let path = folder_left(condition);
        fs::write(path.path().join("log-00000001"), &whole[..length]).unwrap();
        let (folder, found, gap) = open(path.path());
        assert_eq!((found.len(), gap.is_some()), (ends.partition_point(|&end| end <= length), has_gap));
        folder.set_condition(Condition::Stopped).unwrap();
        drop(folder);
        let (_, again, gap) = open(path.path());
        assert_eq!((again.len(), gap.is_some()), (found.len(), has_gap));
    }
}

#[test]
fn the_sample_of_format_1_opens() {
    let (sample, path) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sidecar/journal/format-1"), TempDir::new().unwrap());
    for name in ["status", "snapshot-00000002", "log-00000002"] {
        fs::copy(sample.join(name), path.path().join(name)).unwrap();
    }
    let (folder, events, gap) = open(path.path());
    assert_eq!((folder.id, gap), (Id::new(THEN, 1), None));
    assert!(events.ends_with(&history()));
    let state = state_of(events);
    let first = |state, status| Lookup::Duplicate(OriginalRequest { time: THEN, state, status });
    let known = [99, 1, 2, 3, 4, 7, 10].map(|number| state.look_up(&repeat(number, THEN)));
    let expected = [
        first(WriteState::Answered, Some(200)),
        Lookup::New,
        first(WriteState::Answered, Some(201)),
        first(WriteState::InDoubt, None),
        first(WriteState::InFlight, None),
        Lookup::SentBefore,
        Lookup::SentBefore,
    ];
    assert_eq!(known, expected);
}

#[test]
fn a_snapshot_knows_that_a_write_in_flight_has_been_answered_since() {
    let relayed = |write: &Write| Arc::new(Write { claim: None, ..write.clone() });
    let mut state = state_of([1, 2].map(|number| Event::Began(relayed(&write(number, THEN)))));
    answer(&mut state, relayed(&repeat(1, THEN + 1)));
    let died = |number| Event::Ended {
        id: Id::new(THEN, number),
        at: THEN,
        ending: Ending::InDoubt(Cause::SidecarDied.into()),
    };
    let state = state_of(snapshot(&state).into_iter().chain([died(1), died(2)]));
    assert_eq!((state.contents.doubts.len(), state.contents.doubts.oldest()), (1, Some(Id::new(THEN, 2))));
}

#[test]
fn frequent_restarts_do_not_keep_a_key_for_longer() {
    let mut state = State::new(limits(128 * MIB));
    for minute in 0..90 {
        let now = THEN + minute * 60_000;
        answer(&mut state, write(minute, now));
        state = state_of(snapshot(&state));
        state.expire_keys(now);
        let is_known = state.look_up(&repeat(0, now)) != Lookup::New;
        assert!(if is_known { minute < 68 } else { minute > 60 }, "{minute}");
    }
}

#[test]
fn ids_of_different_replicas_sort_by_time_within_a_millisecond() {
    let at = |micros| std::time::Duration::from_micros(THEN * 1000 + micros);
    let (earlier, later) = (Id::at(at(998), u64::MAX), Id::at(at(999), 0));
    assert!(earlier < later && later < Id::at(at(1000), 0));
    assert_eq!(later.millis(), THEN);
}
