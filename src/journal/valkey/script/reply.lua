-- Applies the operations, and replies with their results and with what the replica has yet to learn.

local results = {}
for index = 2, #ARGV, 3 do
  local row, checks = ARGV[index + 1], ARGV[index + 2]
  results[#results + 1] = operations[ARGV[index]](cjson.decode(row), row, checks ~= '' and cjson.decode(checks)) or ''
end
if may_move_overrides then move_overrides() end

local is_same_epoch = me.seen_epoch == meta.epoch
local cursor, changes = is_same_epoch and me.cursor or 0, {}
local latest = tonumber(meta.changes or 0)
if cursor < latest then
  local ids = call('ZRANGE', P .. 'changes', cursor + 1, '+inf', 'BYSCORE', 'LIMIT', 0, CHANGES_PER_BATCH, 'WITHSCORES')
  for index = 1, #ids, 2 do
    changes[#changes + 1] = ids[index]
    changes[#changes + 1] = call('GET', P .. 'resolved:' .. ids[index]) or call('HGET', P .. 'doubts', ids[index]) or ''
    changes[#changes + 1] = call('GET', P .. 'follow-up:' .. ids[index]) or ''
  end
  cursor = #ids < 2 * CHANGES_PER_BATCH and latest or tonumber(ids[#ids])
end
local version, members, overrides = tonumber(meta.version), {}, {}
if not is_same_epoch or version ~= me.version and not me.skips_lists then
  members, overrides = call('HVALS', P .. 'replicas'), call('HVALS', P .. 'orders')
end
-- Valkey has all that the replica had recorded by this time on its own steady clock.
local complete_until = not is_same_epoch and tonumber(call('HGET', P .. 'complete', me.id)) or 0
local has_more = cursor < latest and 1 or 0
local state = {
  meta.epoch, meta.server, meta.policy or '', now, complete_until, version, cursor, has_more, is_warm and 1 or 0,
}
return { state, results, changes, members, overrides }
