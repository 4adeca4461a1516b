mod bounds;
mod record;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use tempfile::TempDir;

use super::clock::Now;
use super::disk::{Condition, Folder, Lack, append_record, first_line, read_records, start_writer, upgrade};
use super::doubt::*;
use super::encoding::{decode, encode};
use super::gap::{GapCause, Gaps};
use super::record::*;
use super::state::*;
use super::store::Store;
use super::write::{Fingerprint, Write};
use super::{KeyRules, fuzz_records};
use crate::clock::unix_millis;
use crate::key::{Claim, Id, KeyHash, TraceId};
use crate::policy::keep::{Keep, KeepRange};
use crate::policy::outcome::Cause;
use crate::policy::recent::Loss;

const HOUR: u64 = 3_600_000;
/// This is the start of 2027, in Unix milliseconds.
const THEN: u64 = 1_798_761_600_000;

const MIB: usize = 1 << 20;

fn limits(max_memory: usize) -> Limits {
    Limits::new(HOUR, max_memory)
}

fn both_clocks_at(time: u64) -> Now {
    Now { steady: time, shared: time }
}

/// Returns when the gaps in the keys and in the claims end.
fn gap_ends(state: &State) -> [u64; 2] {
    let now = state.clock.now();
    [state.key_gaps(now), state.claim_gaps(now)].map(|[one, other]| one.until.max(other.until))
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
        fingerprint: Some(Fingerprint {
            operation: KeyHash(number),
            endpoint: u32::MAX,
            tenant: Some(u32::MAX),
            action: None,
        }),
        ..Write::default()
    })
}

fn repeat(of: u64, at: u64) -> Write {
    Write { id: Id::new(at, 1 << 40), ..(*write(of, at)).clone() }
}

fn answer(state: &mut State, write: Arc<Write>) {
    let (id, at) = (write.id, write.id.millis());
    state.apply(Event::Began(write));
    state.apply(Event::Ended { id, at, ending: Ending::Answered { status: Some(200), frees_key: false } });
}

fn doubt(write: Arc<Write>) -> Event {
    Event::Doubted(Doubt::new(write, Cause::Timeout.into()))
}

/// Returns every kind of event, ending, cause and outcome in format 2. The sample holds these, so they never change.
fn history() -> Vec<Event> {
    use Cause::*;
    let id = |number| Id::new(THEN, number);
    let lost = [Timeout, ConnectionLost, BadResponse, Failure, KeyInUse];
    let causes = [lost, [ResendRefused, CallerLeft, SidecarDied, ReplicaLost, Other]];
    let series = Some(Series { journal: id(1), first: id(3), attempts: 2, got_2xx: true });
    let mut events: Vec<_> = (1..=4).map(|number| Event::Began(write(number, THEN))).collect();
    for (number, cause) in (10..).zip(causes.concat()) {
        let grounds = Grounds { cause, status: Some(500), upstream_request_id: Some("req_1".into()) };
        events.push(Event::Doubted(Doubt { ended_after: 7, series, ..Doubt::new(write(number, THEN), grounds) }));
    }
    let outcomes =
        [Outcome::NotMade, Outcome::Made, Outcome::Declined, Outcome::Merged, Outcome::Expired, Outcome::Dropped];
    for (number, outcome) in (10..).zip(outcomes).chain([(16, Outcome::Other)]) {
        let resolution = Resolution { outcome, time: THEN, by: Some("local".into()), note: Some("ch_1".into()) };
        events.push(Event::Resolved { id: id(number), resolution, at: 0 });
    }
    events.extend([
        Event::Ended { id: id(1), at: THEN, ending: Ending::NotSent },
        Event::Ended { id: id(2), at: THEN, ending: Ending::Answered { status: Some(201), frees_key: false } },
        doubt(write(3, THEN)),
        Event::FlightResolved { id: id(4), outcome: Outcome::Made },
        Event::Overridden(Override {
            id: id(5),
            route: "cobrança".into(),
            upstream: KeyHash(7),
            open: Some(true),
            until: Some(THEN + HOUR),
            reason: Some("night".into()),
            is_local: false,
        }),
        Event::Roster { fleet: "shop".into(), epoch: "e1".into(), read_at: 0, address: KeyHash(0) },
        Event::Member(Member {
            id: id(6),
            name: "pod-2:8480".into(),
            left: Some(THEN),
            silent: None,
            keep: None,
            since: None,
        }),
        Event::keys(THEN, 0, write(7, THEN).keys.iter().map(|key| key.0)),
        Event::Claimed {
            at: THEN,
            claim: Claim(8),
            time: THEN,
            status: Some(402),
            is_in_doubt: true,
            keep: Keep::default(),
        },
        Event::forgot(Loss { until: THEN, accepted: 0, latest: 0 }, Loss { until: THEN, accepted: THEN, latest: 0 }),
        Event::Gap { until: THEN + 1, gaps: Gaps::default() },
    ]);
    events
}

fn state_of(events: impl IntoIterator<Item = Event>) -> State {
    let mut state = State::new(limits(128 * MIB));
    for event in events {
        upgrade(event, &state).into_iter().for_each(|event| state.apply(event));
    }
    state
}

/// Returns a file with these events, and the offset at which each record ends.
fn file_of(events: &[Event]) -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut ends) = (first_line().into_bytes(), Vec::new());
    for event in events {
        append_record(event, &mut bytes);
        ends.push(bytes.len());
    }
    (bytes, ends)
}

fn open(path: &Path) -> (Folder, Vec<Event>, Option<Lack>) {
    let mut events = Vec::new();
    let opened = Folder::open(path, Arc::default(), |event| events.push(event));
    let (folder, gap) = opened.unwrap_or_else(|error| panic!("{error}"));
    (folder, events, gap)
}

fn folder_left(condition: Condition) -> TempDir {
    let path = TempDir::new().unwrap();
    open(path.path()).0.set_condition(condition, true).unwrap();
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
            let damage = read_records(&bytes[..], |event| found.push(event)).unwrap();
            let intact = ends.iter().filter(|&&end| bytes.get(..end) == Some(&whole[..end])).count();
            assert_eq!(found, events[..intact], "{length} of {size}");
            let is_between_records = [0, first_line().len()].contains(&size) || ends.contains(&size);
            assert_eq!(damage.is_none(), is_between_records && whole.starts_with(&bytes), "{length} of {size}");
        }
    }
}

#[test]
fn a_changed_byte_costs_only_its_own_record() {
    let events = history();
    let (whole, ends) = file_of(&events);
    for place in first_line().len()..whole.len() {
        let (mut bytes, mut expected, mut found) = (whole.clone(), events.clone(), Vec::new());
        bytes[place] ^= 0x10;
        expected.remove(ends.partition_point(|&end| end <= place));
        assert!(read_records(&bytes[..], |event| found.push(event)).unwrap().is_some());
        assert_eq!(found, expected, "{place}");
    }
}

#[test]
fn a_snapshot_that_is_cut_even_between_records_or_missing_is_a_gap() {
    let path = folder_left(Condition::Stopped);
    let (whole, ends) = file_of(&snapshot(&state_of(history())));
    fs::write(path.path().join("log-00000002"), first_line()).unwrap();
    assert_eq!(open(path.path()).2, Some(Lack { cause: GapCause::FileMissing, has_every_claim: false }));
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
        folder.set_condition(Condition::Stopped, false).unwrap();
        drop(folder);
        let (_, again, gap) = open(path.path());
        assert_eq!((again.len(), gap.is_some()), (found.len(), has_gap));
    }
}

#[test]
fn the_samples_of_both_formats_open() {
    for (format, doubts) in [("format-1", 10), ("format-2", 4)] {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sidecar/journal").join(format);
        let path = TempDir::new().unwrap();
        for name in ["status", "snapshot-00000002", "log-00000002"] {
            fs::copy(sample.join(name), path.path().join(name)).unwrap();
        }
        let (folder, events, gap) = open(path.path());
        assert_eq!((folder.id, gap), (Id::new(THEN, 1), None));
        assert!(format == "format-1" || events.ends_with(&history()));
        let state = state_of(events);
        assert_eq!((state.doubts.len(), state.roster.members.len(), state.gaps.claims.until), (doubts, 1, THEN + 1));
        assert_eq!(state.overrides["cobrança"].reason.as_deref(), Some("night"));
        let first = |number, state, status| {
            Lookup::Duplicate(OriginalRequest { time: THEN, state, status, claim: write(number, THEN).claim })
        };
        let known = [99, 1, 2, 3, 4, 7, 10].map(|number| state.look_up(&repeat(number, THEN), KeyRules::default()));
        let expected = [
            first(99, WriteState::Answered, Some(200)),
            Lookup::New,
            first(2, WriteState::Answered, Some(201)),
            first(3, WriteState::InDoubt, None),
            first(4, WriteState::InFlight, None),
            Lookup::SentBefore,
            Lookup::SentUnanswered,
        ];
        assert_eq!(known, expected);
        assert!(state_of(snapshot(&state)).in_flight[&Id::new(THEN, 4)].resolved_as.is_some());
    }
}

#[test]
fn fields_causes_and_kinds_that_a_later_release_adds_are_skipped() {
    let (write, keep_for, later_field) = (write(1, THEN), Some(HOUR), Some(Resolution::new(Outcome::Other, THEN)));
    assert_eq!(decode(&encode(&(0_u8, &write, keep_for))), Some(Event::Began(write.clone())));
    let later_doubt = encode(&(12_u8, encode(&(&write, keep_for)), [50_u8, 0, 0], [0_u8; 9], later_field));
    assert_eq!(decode(&later_doubt), Some(Event::Doubted(Doubt::new(write, Cause::Later.into()))));
    assert_eq!(decode(&encode(&(99_u8, "a new kind"))), Some(Event::Unknown));
}

#[test]
fn no_changed_byte_in_a_record_with_a_good_checksum_causes_a_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    let payloads: Vec<_> =
        history().iter().flat_map(|event| [vec![encode(event).len() as u8], encode(event)]).collect();
    for _ in 0..1000 {
        let mut bytes = payloads.concat();
        let place = rng.usize(..bytes.len());
        bytes[place] = rng.u8(..);
        fuzz_records(&bytes);
    }
}

/// A folder's doubts can be matched with later repeats only while these hashes stay the same.
#[test]
fn a_fingerprint_is_made_as_format_2_says() {
    let (name, method) = (&Arc::from("pay"), &hyper::Method::POST);
    let headers = &[(hyper::header::AUTHORIZATION, "Bearer a".parse().unwrap())].into_iter().collect();
    let facts = super::RequestFacts {
        query: None,
        action: None,
        route: name,
        upstream: KeyHash(7),
        replica: name,
        method,
        method_name: "POST",
        path: "/v1/%61",
        headers,
        keys: vec![KeyHash(1)],
        claimed_key: None,
        reference: None,
        tenant: Some("t".into()),
        whole_tenant: Some("t"),
        trace_id: None,
        arrived: Default::default(),
        keep: Keep::default(),
        checks: None,
    };
    let endpoint = b"M\0\0\0\x04POSTP\0\0\0\x02v1P\0\0\0\x01a";
    let operation = KeyHash::of(&[&endpoint[..], b"T\0\0\0\x01tA\0\0\0\x08Bearer a"].concat());
    let expected = Fingerprint {
        operation,
        endpoint: crc32fast::hash(endpoint),
        tenant: Some(crc32fast::hash(b"t")),
        action: None,
    };
    assert_eq!(Write::new(Id(1), 0, facts).fingerprint, Some(expected));
}

#[test]
fn frequent_restarts_do_not_keep_a_key_for_longer() {
    let mut state = State::new(limits(128 * MIB));
    for minute in 0..90 {
        let now = THEN + minute * 60_000;
        answer(&mut state, write(minute, now));
        state = state_of(snapshot(&state));
        state.expire(both_clocks_at(now));
        let is_known = state.look_up(&repeat(0, now), KeyRules::default()) != Lookup::New;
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
