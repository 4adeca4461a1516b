//! Estimates the memory of each step of loading before it is taken. The sizes were measured with glibc's allocator.

use std::collections::HashSet;

use super::budget::Budget;
use super::file::{File, Hold, Route};
use super::limits::{HOLDS, TextSize};
use super::resolved::PlannedHold;
use super::values::Segment;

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

pub fn allow_parsing(budget: &mut Budget, TextSize { bytes, tokens, values, tables }: TextSize) -> Result<(), String> {
    budget.passing = bytes * BYTE + tokens * TOKEN + values * VALUE + tables * TABLE;
    budget.check(0)
}

pub fn allow_contents(budget: &mut Budget, contents: Contents) -> Result<(), String> {
    // Each upstream may imply a route.
    let routes = contents.routes + contents.upstreams;
    // The parsed text is freed as the routes are made from it, and they take its place.
    budget.passing = budget.passing.max(routes * size_of::<Route>()).saturating_sub(routes * BUILT_LATER);
    budget.kept += routes * (ROUTE + STRING_COPIES * contents.inherited) + contents.upstreams * UPSTREAM;
    budget.kept += STRING_COPIES * contents.strings;
    budget.check(0)
}

/// Allows for the table of the routes' paths, and for each route's copies of the planned holds that cover it.
pub fn allow_routes(budget: &mut Budget, file: &File) -> Result<(), String> {
    let paths = file.routes.values().filter_map(|route| route.path.value.as_ref());
    let starts = paths.flat_map(|path| (1..=path.segments.len()).map(|length| &path.segments[..length]));
    let branches: HashSet<_> = starts.filter(|start| start.last() != Some(&Segment::Any)).collect();
    budget.kept += branches.len() * BRANCH;
    let covered = |hold: &Hold| match &hold.upstream.value {
        Some(name) => {
            let upstreams = file.routes.values().map(|route| route.upstream.value.as_ref());
            upstreams.filter(|upstream| upstream.is_none_or(|upstream| upstream == name)).count()
        }
        None => hold.routes.value.as_ref().map_or(0, Vec::len),
    };
    // A file with more holds than this is refused before any is copied.
    let copies: usize = file.holds.iter().take(HOLDS).map(covered).sum();
    budget.kept += copies * HOLD_COPIES * size_of::<PlannedHold>();
    budget.check(0)
}

/// Returns the memory that one form of a string takes.
pub fn string_bytes(text: &str) -> usize {
    text.len() + STEP * text.matches('/').skip(3).count()
}
