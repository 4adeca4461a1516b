//! The Lua script that applies a batch, and the shape of its reply.

use std::sync::LazyLock;

use redis::{FromRedisValue, ParsingError, Script, Value};

pub const SOURCE: &str = concat!(
    include_str!("start.lua"),
    include_str!("members.lua"),
    include_str!("epoch.lua"),
    include_str!("keys.lua"),
    include_str!("doubts.lua"),
    include_str!("writes.lua"),
    include_str!("reconcile.lua"),
    include_str!("holds.lua"),
    include_str!("upkeep.lua"),
    include_str!("restore.lua"),
    include_str!("reply.lua"),
);
pub static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

pub struct Reply {
    /// The epoch changes whenever Valkey may have lost data.
    pub epoch: String,
    /// The epoch began on a server with this identity, which [`identity`] describes.
    pub server: String,
    pub eviction_policy: String,
    pub time: u64,
    /// Valkey has all that this replica had recorded by this time on its steady clock.
    pub complete_until: u64,
    /// This counts the changes to the members and the overrides.
    pub version: u64,
    /// The changes to the doubts have now been read up to this number.
    pub cursor: u64,
    pub has_more_changes: bool,
    pub is_warm: bool,
    /// The script gives one result for each operation in the batch, in the order in which they were sent.
    pub results: Vec<String>,
    /// Each has a doubt's id, its row, and its follow-up.
    pub changes: Vec<(String, String, String)>,
    /// The members and the overrides come only if their version has changed.
    pub members: Vec<String>,
    pub overrides: Vec<String>,
}

impl FromRedisValue for Reply {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (state, results, changes, members, overrides) = FromRedisValue::from_redis_value(value)?;
        let (epoch, server, eviction_policy, time, complete_until, version, cursor, has_more_changes, is_warm) = state;
        Ok(Self {
            epoch,
            server,
            eviction_policy,
            time,
            complete_until,
            version,
            cursor,
            has_more_changes,
            is_warm,
            results,
            changes,
            members,
            overrides,
        })
    }
}

/// Returns the fields of INFO that a restart, a promotion or an eviction changes, as `epoch.lua` joins them.
pub fn identity(info: &str) -> String {
    let field = |name| info.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    ["run_id:", "master_replid2:", "evicted_keys:"].map(|name| format!("{} ", field(name))).concat()
}
