//! Estimates the memory that a configuration needs before each step of loading it, so that a reload which wouldn't fit
//! is refused. An allocation that fails would end the process.

use std::collections::HashSet;

use super::file::{File, Hold, Route};
use super::resolved::PlannedHold;
use super::values::Segment;
use crate::units;

/// The parser takes this much for each byte, token, value and table. That includes what its lists waste as they double.
const BYTE: usize = 6;
const TOKEN: usize = 56;
const VALUE: usize = 360;
const TABLE: usize = 500;
/// A route or an upstream keeps this much while it is in force, apart from its strings.
const ROUTE: usize = 4300;
const UPSTREAM: usize = 12 << 10;
/// This much of a route is built only after loading, in the memory that loading has freed.
const BUILT_LATER: usize = 2000;
/// A string is kept in up to this many forms, and a planned hold in up to this many lists.
const STRING_COPIES: usize = 7;
const HOLD_COPIES: usize = 4;
/// Each form of a path or a pointer takes this much more for each step after the third.
const STEP: usize = 56;
/// The table that finds routes takes this much for each different start of a path that ends in a fixed segment.
const BRANCH: usize = 330;

/// The memory that loading may take, and what it has needed so far. All are numbers of bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    /// There is no limit at a start, when no running sidecar would be lost.
    room: Option<usize>,
    /// This much stays in use for as long as the configuration is in force.
    pub(super) kept: usize,
    /// This much more is in use until the configuration has been loaded.
    passing: usize,
}

/// What one pass over a text has counted. No count is too low.
#[derive(Default)]
pub struct TextSize {
    pub bytes: usize,
    pub tokens: usize,
    pub values: usize,
    pub tables: usize,
}

/// What a parsed text holds.
#[derive(Default)]
pub struct Contents {
    pub routes: usize,
    pub upstreams: usize,
    /// The strings take this many bytes, with their variables expanded.
    pub strings: usize,
    /// The strings under `[defaults]` that each route gets a copy of take this many bytes.
    pub inherited: usize,
}

impl Budget {
    pub fn of(room: usize) -> Self {
        Self { room: Some(room), ..Self::default() }
    }

    /// Allows for a file's bytes, its text, and what is kept of it.
    pub(super) fn allow_file(&mut self, bytes: usize) -> Result<(), String> {
        self.kept += 2 * bytes;
        self.check(bytes)
    }

    pub(super) fn allow_parsing(&mut self, TextSize { bytes, tokens, values, tables }: TextSize) -> Result<(), String> {
        self.passing = bytes * BYTE + tokens * TOKEN + values * VALUE + tables * TABLE;
        self.check(0)
    }

    pub(super) fn allow_contents(&mut self, contents: Contents) -> Result<(), String> {
        // Each upstream may imply a route.
        let routes = contents.routes + contents.upstreams;
        // The parsed text is freed as the routes are made from it, and they take its place.
        self.passing = self.passing.max(routes * size_of::<Route>()).saturating_sub(routes * BUILT_LATER);
        self.kept += routes * (ROUTE + STRING_COPIES * contents.inherited) + contents.upstreams * UPSTREAM;
        self.kept += STRING_COPIES * contents.strings;
        self.check(0)
    }

    /// Allows for the table of the routes' paths, and for each route's copies of the planned holds that cover it.
    pub(super) fn allow_routes(&mut self, file: &File) -> Result<(), String> {
        let paths = file.routes.values().filter_map(|route| route.path.value.as_ref());
        let starts = paths.flat_map(|path| (1..=path.segments.len()).map(|length| &path.segments[..length]));
        let branches: HashSet<_> = starts.filter(|start| start.last() != Some(&Segment::Any)).collect();
        self.kept += branches.len() * BRANCH;
        let covered = |hold: &Hold| match &hold.upstream.value {
            Some(name) => {
                let upstreams = file.routes.values().map(|route| route.upstream.value.as_ref());
                upstreams.filter(|upstream| upstream.is_none_or(|upstream| upstream == name)).count()
            }
            None => hold.routes.value.as_ref().map_or(0, Vec::len),
        };
        // A file with more holds than this is refused before any is copied.
        let copies: usize = file.holds.iter().take(super::limits::HOLDS).map(covered).sum();
        self.kept += copies * HOLD_COPIES * size_of::<PlannedHold>();
        self.check(0)
    }

    /// Checks that all fits, with `briefly` more bytes for the present step alone.
    fn check(&self, briefly: usize) -> Result<(), String> {
        let needed = self.kept + self.passing + briefly;
        let Some(room) = self.room.filter(|&room| needed > room) else { return Ok(()) };
        let [needed, room] =
            [needed.next_multiple_of(1 << 20), room >> 20 << 20].map(|bytes| units::size(bytes as u64));
        Err(format!(
            "loading it needs {needed} of memory or more, and {room} of max_memory is free: \
             make it smaller, or raise max_memory first"
        ))
    }
}

/// Returns the memory that one form of a string takes.
pub fn string_bytes(text: &str) -> usize {
    text.len() + STEP * text.matches('/').skip(3).count()
}
