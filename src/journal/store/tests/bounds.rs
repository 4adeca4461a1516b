//! What happens at the bounds that `max_memory` sets.

use std::cell::RefCell;
use std::collections::HashMap;

use super::*;

fn doubt(write: Arc<Write>) -> Event {
    Event::Doubted(Doubt { write, grounds: Cause::Timeout.into() })
}

fn random_keys(rng: &mut fastrand::Rng, count: usize, at: u64) -> Event {
    Event::keys(at, std::iter::repeat_with(|| rng.u64(..)).take(count))
}

fn open_store(path: &Path, max_memory: usize) -> Arc<Store> {
    Store::open(path, limits(max_memory)).unwrap_or_else(|error| panic!("{error}"))
}

fn folder_with(events: &[Event]) -> TempDir {
    let path = folder_left(Condition::Stopped);
    fs::write(path.path().join("log-00000001"), file_of(events).0).unwrap();
    path
}

#[test]
fn the_shares_are_three_eighths_and_128_mib_hold_an_hour_at_a_thousand_a_second() {
    for max_memory in [48 * MIB, 128 * MIB, 4096 * MIB] {
        let Limits { keys, claims, doubts, outbox, unwritten, .. } = limits(max_memory);
        assert!(keys + claims + doubts + outbox + 2 * unwritten + limits::TRANSIENT <= max_memory / 8 * 3);
    }
    assert_eq!(Capacity::of(128 * MIB), Capacity { keys: 4_112_064, claims: 379_509, doubts: 32_768 });
}

#[test]
fn the_oldest_doubts_go_when_they_are_too_many_or_too_old() {
    let (store, now, most) = (Store::in_memory(limits(8 * MIB)), unix_millis(), Capacity::of(8 * MIB).doubts);
    store.record(doubt(write(0, now - KEEP_DOUBTS - 1000)));
    store.record(doubt(write(1, now - KEEP_DOUBTS + HOUR)));
    store.expire();
    assert_eq!((store.state().contents.doubts.len(), store.dropped_doubts.get()), (1, 0));

    (2..most as u64 + 2).for_each(|number| store.record(doubt(write(number, now))));
    assert_eq!((store.state().doubts_by_route()["cobrança"], store.dropped_doubts.get()), (most, 1));
    assert_eq!(store.state().contents.doubts.oldest(), Some(Id::new(now, 2)));
    assert!(matches!(store.state().look_up(&repeat(1, now)), Lookup::Duplicate(_)));

    store.state().set_limits(limits(4 * MIB));
    (0..2).for_each(|_| store.expire());
    assert_eq!((store.state().contents.doubts.len(), store.dropped_doubts.get()), (most / 2, 1 + most as u64 / 2));
}

#[test]
fn long_doubts_take_no_more_memory_than_ordinary_ones() {
    let (store, now) = (Store::in_memory(limits(4 * MIB)), unix_millis());
    for number in 0..2000 {
        let reference = (number >= 1500).then(|| "語".repeat(128).into());
        store.record(doubt(Write { reference, ..(*write(number, now)).clone() }.into()));
        assert!(store.state().contents.doubts.bytes() <= limits(4 * MIB).doubts);
    }
    assert_eq!(store.state().contents.doubts.len() as u64 + store.dropped_doubts.get(), 2000);
}

#[test]
fn a_full_memory_of_keys_leaves_the_claims_whole_and_its_gap_outlasts_a_snapshot() {
    let (mut state, mut rng) = (State::new(limits(4 * MIB)), fastrand::Rng::with_seed(1));
    answer(&mut state, write(1, THEN));
    (0..200).for_each(|_| state.apply(random_keys(&mut rng, 1000, THEN)));
    for state in [&state, &state_of(snapshot(&state))] {
        assert_eq!((state.key_gap_until(), state.claim_gap_until()), (THEN + HOUR, 0));
        assert!(matches!(state.look_up(&repeat(1, THEN)), Lookup::Duplicate(_)));
    }
}

#[test]
fn a_folder_from_a_larger_memory_opens_with_gaps_that_no_earlier_acceptance_ends() {
    let (now, mut rng) = (unix_millis(), fastrand::Rng::with_seed(1));
    let mut events: Vec<_> = (0..1500).map(|number| doubt(write(number, now))).collect();
    events.extend((0..200).map(|_| random_keys(&mut rng, 1000, now)));
    events.extend((0..20_000).map(|_| Event::Claimed { at: now, claim: Claim(rng.u128(..)), time: now, status: None }));
    events.extend([Event::Forgot { keys: Loss::default(), claims: Loss::default() }, Event::Gap { until: 0 }]);
    let paths = [folder_with(&events), folder_with(&events)];

    let whole = open_store(paths[0].path(), 128 * MIB);
    assert_eq!((whole.lock().has_gap(), whole.dropped_doubts.get()), (false, 0));

    let (store, most) = (open_store(paths[1].path(), 4 * MIB), Capacity::of(4 * MIB).doubts);
    let state = store.lock();
    assert!(state.key_gap_until() >= now + HOUR && state.claim_gap_until() >= now + HOUR);
    assert_eq!((state.contents.doubts.len(), store.dropped_doubts.get()), (most, 1500 - most as u64));
    assert!(state.bytes() < 4 * MIB / 3);
    drop(state);
    store.accept_gap();
    assert!(!store.lock().has_gap());
}

#[test]
fn a_snapshot_that_is_read_while_calls_go_on_and_its_log_give_the_same_state() {
    let (mut rng, mut state) =
        (fastrand::Rng::with_seed(1), state_of((0..500).map(|number| doubt(write(number, THEN)))));
    (500..2000).for_each(|number| answer(&mut state, write(number, THEN)));
    let (begun, state, mut log, mut next) = (Snapshot::begin(&state), RefCell::new(state), Vec::new(), 2000);
    let meanwhile = |_: &Event| {
        let (id, was_made) = (Id::new(THEN, rng.u64(..next)), rng.bool());
        let ending = if rng.bool() { Ending::InDoubt(Cause::Timeout.into()) } else { Ending::NotSent };
        let ended = Event::Ended { id: Id::new(THEN, next), at: THEN, ending };
        for event in [Event::Resolved { id, at: THEN, was_made }, Event::Began(write(next, THEN)), ended] {
            log.push(event.clone());
            state.borrow_mut().apply(event);
        }
        next += 1;
    };
    let read: Vec<_> = begun.events(|| state.borrow()).inspect(meanwhile).collect();
    let (state, reopened) = (state.into_inner(), state_of(read.into_iter().chain(log)));
    assert!(state.contents.doubts.after(Id(0), None).eq(reopened.contents.doubts.after(Id(0), None)));
    for number in 0..next {
        assert_eq!(state.look_up(&repeat(number, THEN)), reopened.look_up(&repeat(number, THEN)), "{number}");
    }
}

/// Zero where the system doesn't say.
fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok());
    peak.map_or(0, |kib: usize| kib << 10)
}

/// Each second has 1,000 keyed writes, of which one ends in doubt and 90 have claims. Run it alone, with
/// `cargo test --lib a_day -- --ignored --nocapture`.
#[test]
#[ignore = "slow, and it measures the whole process"]
fn a_day_at_a_thousand_writes_a_second_leaves_the_memory_flat() {
    let (max_memory, before, mut rng) = (128 * MIB, resident_bytes(), fastrand::Rng::with_seed(1));
    let (mut state, mut hours) = (State::new(limits(max_memory)), Vec::new());
    for second in 0..86_400 {
        let now = THEN + second * 1000;
        state.apply(doubt(write(second, now)));
        while let Some(surplus) = state.surplus_doubt() {
            state.apply(Event::Resolved { id: surplus.write.id, at: now, was_made: true });
        }
        for _ in 0..90 {
            state.apply(Event::Claimed { at: now, claim: Claim(rng.u128(..)), time: now, status: Some(200) });
        }
        let mut hash = rng.u64(..);
        for _ in 0..999 {
            hash = hash.wrapping_add(0x9e37_79b9_7f4a_7c15);
            state.contents.keys.insert(hash, now, HOUR);
        }
        state.expire_keys(now);
        if second % 3600 == 3599 {
            hours.push((state.bytes(), resident_bytes() - before));
        }
    }
    let mut record = Vec::new();
    let size = |event| {
        record.clear();
        format::encode(&event, &mut record);
        record.len()
    };
    let snapshot: usize = Snapshot::begin(&state).events(|| &state).map(size).sum();
    let peak = resident_bytes() - before;
    println!("counted and resident bytes by the hour: {hours:?}\nthe peak: {peak}\na snapshot: {snapshot}");
    assert_eq!((state.key_gap_until(), state.claim_gap_until()), (0, 0));
    // The doubts reach their bound in the tenth hour.
    assert!(hours[23].0 < hours[11].0 + MIB / 4 && hours[23].1 < hours[11].1 + 2 * MIB);
    assert!(peak < max_memory / 8 * 3 && snapshot < max_memory / 5 * 2);
}

/// A small memory, so that many times what it holds is soon written.
#[tokio::test]
#[ignore = "slow"]
async fn the_folder_stays_within_its_bound_however_much_is_written() {
    let (path, mut rng) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(1));
    let (store, start, mut peak, mut logs) = (open_store(path.path(), 16 * MIB), unix_millis(), 0, HashMap::new());
    for minute in 0..1440 {
        let now = start + minute * 60_000;
        (0..60).for_each(|second| store.record(doubt(write(minute * 60 + second, now))));
        (0..3).for_each(|_| store.record(random_keys(&mut rng, 3000, now)));
        store.until_written().await;
        let size = |file: fs::DirEntry| Some((file.file_name().into_string().ok()?, file.metadata().ok()?.len()));
        let files: Vec<_> = fs::read_dir(path.path()).unwrap().flatten().filter_map(size).collect();
        peak = peak.max(files.iter().map(|(_, size)| size).sum());
        logs.extend(files.into_iter().filter(|(name, _)| name.starts_with("log")));
        assert!(store.memory_used() < 16 * MIB / 8 * 3 + limits::TRANSIENT);
    }
    let written: u64 = logs.values().sum();
    println!("of {written} bytes written, the folder never had more than {peak}");
    assert!(written > 64 << 20 && peak < 64 << 20);
}
