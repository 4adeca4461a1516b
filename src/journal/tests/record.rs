//! The record of resolved doubts, and the indexes by which doubts are found.

use std::collections::BTreeMap;

use super::*;

fn resolved(number: u64, outcome: Outcome, must_deliver: bool) -> Event {
    let open = Doubt::new(write(number, THEN), Cause::Timeout.into());
    Event::Doubted(Doubt { resolutions: vec![Resolution::new(outcome, THEN)], must_deliver, ..open })
}

#[test]
fn a_full_list_drops_what_matters_least_first() {
    let (store, most) = (Store::in_memory(limits(MIB)), Capacity::within(&limits(MIB)).doubts as u64);
    let refusal = Write { claim: None, ..(*write(3, THEN)).clone() };
    for event in [
        doubt(write(0, THEN)),
        resolved(1, Outcome::Made, false),
        resolved(2, Outcome::NotMade, true),
        Event::Doubted(Doubt::new(refusal.into(), Cause::KeyUnchecked.into())),
        resolved(4, Outcome::Declined, false),
    ] {
        store.lock().record(event);
    }
    let mut dropped = Vec::new();
    for number in 5..most + 5 {
        let mut store = store.lock();
        store.record(doubt(write(number, THEN)));
        assert!(store.doubt_bytes() <= limits(MIB).doubts);
        let gone: Vec<_> =
            (0..5).filter(|&old| store.doubt(Id::new(THEN, old)).is_none() && !dropped.contains(&old)).collect();
        assert_eq!(gone.len(), usize::from(number >= most));
        dropped.extend(gone);
    }
    assert_eq!((dropped, store.dropped_doubts.get()), (vec![4, 3, 1, 2, 0], 2));
}

#[test]
fn a_record_is_kept_for_30_days_from_its_latest_resolution() {
    let mut state = state_of([resolved(1, Outcome::Declined, false), resolved(2, Outcome::Declined, false)]);
    let mut corrected = state.doubt(Id::new(THEN, 2)).unwrap();
    corrected.resolutions.push(Resolution::new(Outcome::Made, THEN + HOUR));
    state.apply(Event::Doubted(corrected));
    let kept = [0, 1, HOUR + 1].map(|later| {
        state.expire(both_clocks_at(THEN + KEEP_DOUBTS + later));
        state.resolved.len()
    });
    assert_eq!(kept, [2, 1, 0]);
}

#[test]
fn a_key_that_was_not_made_is_new_again_if_it_would_have_been_forgotten() {
    for (waited, lookup) in [(HOUR, Lookup::SentUnanswered), (HOUR + 1, Lookup::New)] {
        let resolution = Resolution::new(Outcome::NotMade, THEN + waited);
        let state = state_of([doubt(write(1, THEN)), Event::Resolved { id: Id::new(THEN, 1), resolution, at: 0 }]);
        assert_eq!(state.look_up(&repeat(1, THEN), KeyRules::default()), lookup);
    }
}

#[test]
fn the_indexes_agree_with_the_doubts_after_any_changes() {
    let (mut rng, mut doubts, mut model) = (fastrand::Rng::with_seed(1), Doubts::default(), BTreeMap::new());
    for _ in 0..3000 {
        // Each id belongs to one of eight payments, and the attempts at one payment share a row.
        let number = rng.u64(..40);
        let (id, payment) = (Id::new(THEN, number), number % 8);
        if rng.bool() {
            let route = if payment < 3 { "a" } else { "b" }.into();
            let write = Write { id, route, claim: None, ..(*write(payment, THEN)).clone() };
            doubts
                .insert(&Doubt { ended_after: rng.u64(..9000), ..Doubt::new(write.into(), Cause::Timeout.into()) }, 0);
            model.insert(id, payment);
        } else {
            assert_eq!(doubts.remove(id).is_some(), model.remove(&id).is_some());
        }
        let first_of = |payment| model.iter().find(|&(_, &other)| other == payment).map(|(&id, _)| id);
        let found =
            |filter| doubts.search(Id(0), &filter).filter_map(|(id, is_row)| is_row.then_some(id)).collect::<Vec<_>>();
        let reference = Some(format!("order-{payment}").into());
        assert_eq!(found(Filter { reference, ..Filter::default() }), Vec::from_iter(first_of(payment)));
        for (route, payments) in [("a", 0..3), ("b", 3..8)] {
            let mut rows: Vec<_> = payments.filter_map(first_of).collect();
            rows.sort();
            assert_eq!(found(Filter { route: Some(route.into()), ..Filter::default() }), rows);
            let counted = doubts.rows_by_route().get(route).map(|rows| (rows.count, rows.oldest));
            assert_eq!(counted, rows.first().map(|&oldest| (rows.len(), oldest)));
            let key = (route.into(), KeyHash(7));
            let scheduled = |&row: &Id| doubts.schedule.firsts(&key, THEN, |id| id != row).count();
            assert_eq!(model.keys().filter(|id| scheduled(id) > 0).copied().collect::<Vec<_>>(), rows);
        }
    }
}

#[test]
fn a_question_is_not_put_off_by_a_clock_that_has_stepped_back() {
    let state = state_of([doubt(write(1, THEN))]);
    let due = |now| state.doubts.schedule.firsts(&("cobrança".into(), KeyHash(7)), now, |_| false).next().unwrap().time;
    assert_eq!([due(THEN), due(THEN - 24 * HOUR)], [THEN + 2000, THEN - 24 * HOUR]);
}

#[test]
fn a_restore_skips_only_the_doubts_that_are_known_not_to_have_changed_since() {
    let changed_at =
        |number| [THEN - 1, 0, THEN][[2500, 4999].iter().position(|&it| it == number).map_or(0, |at| at + 1)];
    let event = |number| {
        Event::Doubted(Doubt {
            changed_at: changed_at(number),
            ..Doubt::new(write(number, THEN), Cause::Timeout.into())
        })
    };
    let (state, mut scan) = (state_of((0..5000).map(event)), Scan::new(Some(Id(0)), THEN));
    let mut ids = Vec::new();
    while let Some(Piece::Doubts(doubts)) = scan.next(&state) {
        ids.extend(doubts.iter().map(|doubt| doubt.write.id));
    }
    assert_eq!(ids, [2500, 4999].map(|number| Id::new(THEN, number)));
}
