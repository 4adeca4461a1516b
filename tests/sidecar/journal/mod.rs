//! The journal of a sidecar with no fleet.

mod attempts;
mod command;
mod disk;
mod doubts;
mod fields;
mod folder;
mod gaps;
mod holds;
mod keeping;
mod list;
mod repeats;
mod resolving;
mod restarts;

use std::path::PathBuf;

use serde_json::Value;

use crate::support::*;

const ROUTE: Option<&str> = Some("gateway");
const REFUSES: &str = "[routes.once]\npath = '/once'\nrepeats = 'refuse'\n";

/// With a journal in the folder `journal`.
fn configured(gateway: &Gateway, rest: &str) -> Folder {
    Folder::with_config(format!("state_dir = 'journal'\n{}", upstream(&gateway.url(), rest)))
}

fn start(gateway: &Gateway, rest: &str) -> Sidecar {
    Sidecar::start_in(configured(gateway, rest))
}

/// A busy machine can stall any disk for a moment, and a kill just then rightly leaves a gap.
fn end(sidecar: Sidecar, signal: Signal) -> Folder {
    let is_sound =
        || journal(&sidecar)["disk_failing"] == false && !sidecar.folder.read("journal/status").contains("unrecorded");
    wait_until("a sound disk", is_sound);
    end_at_once(sidecar, signal)
}

fn end_at_once(Sidecar { process, folder, .. }: Sidecar, signal: Signal) -> Folder {
    process.signal(signal);
    process.finish();
    folder
}

pub fn restart(sidecar: Sidecar, signal: Signal) -> Sidecar {
    Sidecar::start_in(end(sidecar, signal))
}

fn keyed(target: &str, key: &str) -> Vec<u8> {
    charge(target, &[&format!("Idempotency-Key: {key}")])
}

#[track_caller]
fn pay(sidecar: &Sidecar, target: &str, key: &str) -> Message {
    sidecar.call(keyed(target, key))
}

#[track_caller]
fn post(sidecar: &Sidecar, target: &str) -> Message {
    Client::connect(sidecar.admin_address).call(request(&format!("POST {target}"), &[], ""))
}

#[track_caller]
fn hold_all(sidecar: &Sidecar) {
    assert_eq!(post(sidecar, "/internal/controls/force-open?all=true").status(), 200);
}

fn journal(sidecar: &Sidecar) -> Value {
    sidecar.admin("/internal/circuit-breaker").json()["journal"].take()
}

/// The list, once it has this many.
#[track_caller]
fn doubts(sidecar: &Sidecar, count: usize) -> Vec<Value> {
    wait_for(&format!("{count} doubts"), || {
        sidecar.admin("/internal/doubts").json()["doubts"].as_array().filter(|list| list.len() == count).cloned()
    })
}

fn column<'a>(doubts: &'a [Value], name: &str) -> Vec<&'a str> {
    doubts.iter().map(|doubt| doubt[name].as_str().unwrap_or_default()).collect()
}

#[track_caller]
fn resolve(sidecar: &Sidecar, doubt: &Value, verdict: &str) {
    let id = doubt["id"].as_str().unwrap();
    // Without force, `not_made` would have to wait for the route's timeout.
    let answer = post(sidecar, &format!("/internal/doubts/{id}/resolve?as={verdict}&force=true"));
    assert_eq!(answer.status(), 200, "{answer:?}");
}

/// The journal's files whose names start so, in order.
fn files(folder: &Folder, start: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder.path().join("journal")).unwrap().map(Result::unwrap);
    let chosen = entries.filter(|entry| entry.file_name().to_str().unwrap().starts_with(start));
    let mut paths: Vec<_> = chosen.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Adds what a snapshot says when its memory of keys has overflowed, which would take millions of calls.
pub fn with_forgotten_keys(folder: Folder) -> Folder {
    let (kind, until) = (11_u8, jiff::Timestamp::now().as_millisecond() as u64 + 3_600_000);
    with_records(folder, [(kind, [until, 0], [0_u64, 0])])
}

/// Adds records to the latest log.
fn with_records(folder: Folder, events: impl IntoIterator<Item = impl serde::Serialize>) -> Folder {
    let log = files(&folder, "log").pop().unwrap();
    let mut bytes = std::fs::read(&log).unwrap();
    for event in events {
        let payload = postcard::to_stdvec(&event).unwrap();
        let checksum = crc32fast::hash(&payload).to_le_bytes();
        bytes.extend([&[0xb7, 0xd1, payload.len() as u8, 0], &checksum[..], &payload].concat());
    }
    std::fs::write(log, bytes).unwrap();
    folder
}

/// Every byte of the journal.
pub fn stored(folder: &Folder) -> Vec<u8> {
    files(folder, "").iter().flat_map(|path| std::fs::read(path).unwrap_or_default()).collect()
}

/// Each start folds the older files into one.
pub fn wait_for_snapshot(folder: &Folder) {
    wait_until("a snapshot and its log alone", || match (&files(folder, "snapshot")[..], &files(folder, "log")[..]) {
        ([snapshot], [log]) => {
            snapshot.to_str().unwrap().rsplit('-').next() == log.to_str().unwrap().rsplit('-').next()
                && std::fs::read_to_string(log).is_ok_and(|log| log.lines().count() == 1)
        }
        _ => false,
    });
}
