//! What happens at the bounds that `max_memory` sets.

use std::cell::RefCell;
use std::collections::HashMap;

use super::*;

fn random_keys(rng: &mut fastrand::Rng, count: usize, at: u64) -> Event {
    Event::keys(at, HOUR, std::iter::repeat_with(|| rng.u64(..)).take(count))
}

fn open_store(path: &Path, max_memory: usize) -> Arc<Store> {
    let store = Store::open(path, limits(max_memory), true, None).unwrap_or_else(|error| panic!("{error}"));
    start_writer(&store).unwrap();
    store
}

fn folder_with(events: &[Event]) -> TempDir {
    let path = folder_left(Condition::Stopped);
    fs::write(path.path().join("log-00000001"), file_of(events).0).unwrap();
    path
}

fn refusing(max_memory: usize, keep: Keep) -> Limits {
    Limits { claim_times: KeepRange::of([keep]), ..limits(max_memory) }
}

fn claimed(number: u64, at: u64, keep: Keep) -> Event {
    let claim = Claim(fastrand::Rng::with_seed(number).u128(..));
    Event::Claimed { at, claim, time: at, status: Some(200), is_in_doubt: false, keep }
}

#[test]
fn the_journal_takes_its_stated_share_and_128_mib_hold_a_day_of_claims_at_ten_a_second() {
    let day = Keep::of_route(None, true);
    for max_memory in [48 * MIB, 128 * MIB, 4096 * MIB] {
        assert!(Capacity::within(&limits(max_memory)).bytes <= max_memory / 64 * 24);
        assert!(Capacity::within(&refusing(max_memory, day)).bytes <= max_memory / 64 * 38);
    }
    let Capacity { keys, claims, doubts, claim_rate, .. } = Capacity::within(&refusing(128 * MIB, day));
    assert_eq!((keys, claims, doubts), (4_112_064, 1_067_637, 52_428));
    assert!(claim_rate.is_some_and(|(rate, keep)| rate > 10.0 && keep == 24 * HOUR));
}

#[test]
fn a_full_memory_drops_claims_over_an_hour_old_with_no_gap_unless_the_file_promises_them() {
    for (keep, has_room) in [(Keep::of_route(None, true), true), (Keep::exactly(24 * HOUR), false)] {
        let (mut state, mut now) = (State::new(refusing(MIB, keep)), THEN);
        let mut count = 0;
        while count < 30_000 && state.claims_full_until(now).is_none() {
            state.apply(claimed(count, now, keep));
            (count, now) = (count + 1, now + 1000);
        }
        assert_eq!((count == 30_000, state.claims.dropped > 0), (has_room, has_room));
        assert!(gap_ends(&state)[1] < now);
        let is_kept = |number| state.claims.get(Claim(fastrand::Rng::with_seed(number).u128(..))).is_some();
        assert!((if has_room { count - 3600 } else { 0 }..count).all(is_kept));
        for advice in [refusing(2 * MIB, keep), refusing(MIB, Keep::exactly(HOUR))] {
            state.set_limits(advice);
            assert_eq!(state.claims_full_until(now), None);
        }
    }
}

#[test]
fn the_oldest_doubts_go_when_they_are_too_many_or_too_old() {
    let (store, now, most) =
        (Store::in_memory(limits(8 * MIB)), unix_millis(), Capacity::within(&limits(8 * MIB)).doubts);
    store.lock().record(doubt(write(0, now - KEEP_DOUBTS - 1000)));
    store.lock().record(doubt(write(1, now - KEEP_DOUBTS + HOUR)));
    store.expire();
    assert_eq!((store.lock().doubts.len(), store.expired_doubts.get(), store.dropped_doubts.get()), (1, 1, 0));

    (2..most as u64 + 2).for_each(|number| store.lock().record(doubt(write(number, now))));
    assert_eq!((store.lock().doubts.rows_by_route()["cobrança"].count, store.dropped_doubts.get()), (most, 1));
    assert_eq!(store.lock().doubts.oldest().unwrap().write.id, Id::new(now, 2));
    for forgotten in [0, 1] {
        let lookup = store.lock().look_up(&repeat(forgotten, now), KeyRules::default());
        assert!(matches!(lookup, Lookup::Duplicate(OriginalRequest { state: WriteState::InDoubt, .. })));
    }

    store.lock().inner.state.set_limits(limits(4 * MIB));
    (0..2).for_each(|_| store.expire());
    assert_eq!((store.lock().doubts.len(), store.dropped_doubts.get()), (most / 2, 1 + most as u64 / 2));
}

#[test]
fn long_doubts_take_no_more_memory_than_ordinary_ones() {
    let (store, now) = (Store::in_memory(limits(4 * MIB)), unix_millis());
    for number in 0..2000 {
        let reference = (number >= 1500).then(|| "語".repeat(128).into());
        store.lock().record(doubt(Write { reference, ..(*write(number, now)).clone() }.into()));
        assert!(store.lock().doubts.bytes() <= limits(4 * MIB).doubts);
    }
    assert_eq!(store.lock().doubts.len() as u64 + store.dropped_doubts.get(), 2000);
}

#[test]
fn a_full_memory_of_keys_leaves_the_claims_whole_and_its_gap_outlasts_a_snapshot() {
    let (mut state, mut rng) = (State::new(limits(4 * MIB)), fastrand::Rng::with_seed(1));
    answer(&mut state, write(1, THEN));
    (0..200).for_each(|_| state.apply(random_keys(&mut rng, 1000, THEN)));
    for state in [&state, &state_of(snapshot(&state))] {
        assert_eq!(gap_ends(state), [THEN + HOUR, 0]);
        assert!(matches!(state.look_up(&repeat(1, THEN), KeyRules::default()), Lookup::Duplicate(_)));
    }
}

#[test]
fn a_folder_from_a_larger_memory_opens_with_gaps_that_no_earlier_acceptance_ends() {
    let (now, mut rng) = (unix_millis(), fastrand::Rng::with_seed(1));
    let mut events: Vec<_> = (0..2500).map(|number| doubt(write(number, now))).collect();
    events.extend((0..200).map(|_| random_keys(&mut rng, 1000, now)));
    events.extend((0..50_000).map(|_| Event::Claimed {
        at: now,
        claim: Claim(rng.u128(..)),
        time: now,
        status: None,
        is_in_doubt: false,
        keep: Keep::exactly(HOUR),
    }));
    events.extend([Event::forgot(Loss::default(), Loss::default()), Event::gaps(Gaps::default())]);
    let paths = [folder_with(&events), folder_with(&events)];

    let has_gap = |state: &State| gap_ends(state).iter().any(|&end| end > now);
    let whole = open_store(paths[0].path(), 128 * MIB);
    assert_eq!((has_gap(&whole.lock()), whole.dropped_doubts.get()), (false, 0));

    let (store, most) = (open_store(paths[1].path(), 4 * MIB), Capacity::within(&limits(4 * MIB)).doubts);
    let state = store.lock();
    assert!(gap_ends(&state).iter().all(|&end| end >= now + HOUR));
    assert_eq!((state.doubts.len(), store.dropped_doubts.get()), (most, 2500 - most as u64));
    assert!(state.bytes() <= 4 * MIB / 64 * 33);
    drop(state);
    store.accept_gap();
    assert!(!has_gap(&store.lock()));
}

#[test]
fn a_snapshot_that_is_read_while_calls_go_on_and_its_log_give_the_same_state() {
    let (mut rng, mut state) =
        (fastrand::Rng::with_seed(1), state_of((0..500).map(|number| doubt(write(number, THEN)))));
    (500..2000).for_each(|number| answer(&mut state, write(number, THEN)));
    let (begun, state, mut log, mut next) = (Snapshot::begin(&state), RefCell::new(state), Vec::new(), 2000);
    let meanwhile = |_: &Event| {
        let resolution = Resolution::new(if rng.bool() { Outcome::Made } else { Outcome::NotMade }, THEN);
        let not_sent = Event::Ended { id: Id::new(THEN, next), at: THEN, ending: Ending::NotSent };
        let ended = if rng.bool() { doubt(write(next, THEN)) } else { not_sent };
        for event in [
            Event::Resolved { id: Id::new(THEN, rng.u64(..next)), resolution, at: THEN },
            Event::Began(write(next, THEN)),
            ended,
        ] {
            log.push(event.clone());
            state.borrow_mut().apply(event);
        }
        next += 1;
    };
    let read: Vec<_> = begun.events(|| state.borrow()).inspect(meanwhile).collect();
    let (state, reopened) = (state.into_inner(), state_of(read.into_iter().chain(log)));
    assert!(state.doubts.after(Id(0)).eq(reopened.doubts.after(Id(0))));
    for number in 0..next {
        assert_eq!(
            state.look_up(&repeat(number, THEN), KeyRules::default()),
            reopened.look_up(&repeat(number, THEN), KeyRules::default()),
            "{number}"
        );
    }
}

/// Returns the peak of the process's resident memory, or zero where the system doesn't say.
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
            state.apply(Event::Resolved {
                id: surplus.write.id,
                resolution: Resolution::new(Outcome::Dropped, now),
                at: now,
            });
        }
        for _ in 0..90 {
            state.apply(Event::Claimed {
                at: now,
                claim: Claim(rng.u128(..)),
                time: now,
                status: Some(200),
                is_in_doubt: false,
                keep: Keep::exactly(HOUR),
            });
        }
        let mut hash = rng.u64(..);
        for _ in 0..999 {
            hash = hash.wrapping_add(0x9e37_79b9_7f4a_7c15);
            state.keys.insert(hash, now, HOUR);
        }
        state.expire(both_clocks_at(now));
        if second % 3600 == 3599 {
            hours.push((state.bytes(), resident_bytes() - before));
        }
    }
    let mut record = Vec::new();
    let size = |event| {
        record.clear();
        append_record(&event, &mut record);
        record.len()
    };
    let snapshot: usize = Snapshot::begin(&state).events(|| &state).map(size).sum();
    let peak = resident_bytes() - before;
    println!("counted and resident bytes by the hour: {hours:?}\nthe peak: {peak}\na snapshot: {snapshot}");
    assert_eq!(gap_ends(&state), [0, 0]);
    // The doubts reach their bound in the fifteenth hour.
    assert!(hours[23].0 < hours[15].0 + MIB / 4 && hours[23].1 < hours[15].1 + 2 * MIB);
    // The journal's share is 24 64ths, and an hour of these claims takes 5 more.
    assert!(peak < max_memory / 64 * 29 && snapshot < max_memory / 2);
}

/// The memory is small, so that the test soon writes many times what it holds.
#[tokio::test]
#[ignore = "slow"]
async fn the_folder_stays_within_its_bound_however_much_is_written() {
    let (path, mut rng) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(1));
    let (store, start, mut peak, mut logs) = (open_store(path.path(), 16 * MIB), unix_millis(), 0, HashMap::new());
    for minute in 0..1440 {
        let now = start + minute * 60_000;
        (0..60).for_each(|second| store.lock().record(doubt(write(minute * 60 + second, now))));
        (0..3).for_each(|_| store.lock().record(random_keys(&mut rng, 3000, now)));
        store.until_written().await;
        let size = |file: fs::DirEntry| Some((file.file_name().into_string().ok()?, file.metadata().ok()?.len()));
        let files: Vec<_> = fs::read_dir(path.path()).unwrap().flatten().filter_map(size).collect();
        peak = peak.max(files.iter().map(|(_, size)| size).sum());
        logs.extend(files.into_iter().filter(|(name, _)| name.starts_with("log")));
        // Keys and doubts have 19 64ths, and the claims that the dropped doubts leave take under 10 more.
        assert!(store.memory_used() < 16 * MIB / 64 * 29 + TRANSIENT);
    }
    let written: u64 = logs.values().sum();
    println!("of {written} bytes written, the folder never had more than {peak}");
    assert!(written > 64 << 20 && peak < 64 << 20);
}
