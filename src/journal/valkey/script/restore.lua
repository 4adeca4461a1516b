-- Restoring: a replica gives Valkey what it knows, as it starts and in each new epoch.

-- Compares the members that a replica last saw with those that Valkey has, and awaits any whose writes it may lack.
local function compare_members(roster)
  local from, lost_at = tonumber(meta.intact_until or 0), tonumber(meta.began)
  if roster.has_moved then
    from, lost_at = 0, now
  elseif roster.read_at < tonumber(meta.intact_since or 0) then
    from, lost_at = 0, tonumber(meta.intact_since)
  end
  local merged_until = (get_member(EARLIER_MEMBERS) or {}).left or 0
  for _, other in ipairs(roster.members) do
    for field, value in pairs(other) do other[field] = present(value) end
    local known, gone_at = get_member(other.id), departure(other)
    local is_unknown = not known and not (other.left and other.left <= merged_until)
    local known_gone_at = known and departure(known)
    local has_lost_a_run = known_gone_at and known_gone_at ~= gone_at and known_gone_at < roster.read_at
    local last_active = math.min(gone_at or lost_at, lost_at)
    if (is_unknown or has_lost_a_run) and now < last_active + keep_of(other) then
      put_member(other)
      call('HDEL', P .. 'whole', other.id)
      -- While a fleet moves to another name or server, its running members may still take claims in the old place.
      await_restore(other, last_active, from, lost_at + (roster.has_moved and not gone_at and GONE or 0))
    end
  end
end

function operations.restore_members(roster)
  local intact_since, intact_until = tonumber(meta.intact_since or 0), tonumber(meta.intact_until or 0)
  -- A roster from a time that has survived can only name members that Valkey has since forgotten on purpose.
  local has_survived = intact_since <= roster.read_at and roster.read_at < intact_until
  local accepted_at = tonumber(meta.accepted_at or 0)
  local is_accepted = meta.accepted == meta.epoch or math.max(roster.read_at, intact_since) < accepted_at
  if roster.has_moved or not (has_survived or is_accepted) then compare_members(roster) end
  -- A replica that was cut off before the end of the epoch can't say who came after.
  if roster.connected_until < intact_until - LOST then return end
  local whole, has_witnessed = call('HGETALL', P .. 'whole'), {}
  for _, epoch in ipairs(roster.witnessed) do has_witnessed[epoch] = true end
  for index = 1, #whole, 2 do
    if has_witnessed[whole[index + 1]] then stop_awaiting(whole[index]) end
  end
end

operations.restore_override = operations.override
operations.restore_resolved = operations.resolve
operations.restore_follow_up = operations.follow_up

-- Returns the route's other scopes, so that the replica's first write needn't find them out.
function operations.restore_scope(used)
  keep_scope(used.route, used.scope, used.lasts)
  return (unchecked_scopes(used.route, { used.scope }))
end

-- This write was given its claim before the loss. Another write in flight that has it since will be refused.
function operations.restore_flight(write, row)
  local is_own, holder = holds_claim(write)
  if holder and not is_own and string.find(holder, ' in_flight ', 1, true) then
    call('DEL', P .. 'claim:' .. write.claim)
  end
  enter(write, row)
end

function operations.restore_doubt(_, row)
  add_doubt(row, me.id)
end

function operations.restore_keys(batch)
  for _, hash in ipairs(batch.items) do
    local old = call('SET', key_name(hash), 1, 'NX', 'GET', 'PX', batch.lasts)
    -- The key names a write in flight as its only one, which is no longer true.
    if old and #old == #me.id then call('SET', key_name(hash), 1, 'KEEPTTL') end
  end
end

function operations.restore_claims(batch)
  for _, claim in ipairs(batch.items) do
    local name = P .. 'claim:' .. claim[1]
    local released = meta.has_released and tonumber(operations.released_until(claim[1]))
    local is_released = released and time_in(claim[2]) <= released
    local holder = not is_released and call('SET', name, claim[2], 'NX', 'GET', 'PX', batch.lasts)
    -- A holder that isn't answered could still free the claim, so the restored one replaces it.
    if holder and not string.find(holder, ' answered ', 1, true) then
      call('SET', name, claim[2], 'KEEPTTL')
      call('PEXPIRE', name, batch.lasts, 'GT')
    end
  end
end

function operations.restored(done)
  if done.epoch ~= meta.epoch then return end
  local spared = {}
  for _, id in ipairs(done.in_flight) do spared[id] = true end
  -- A journal with no gap has seen the end of every other write. One that still holds a claim is listed all the same,
  -- or nobody could free its key.
  for _, row in ipairs(done.gap_lasts == 0 and call('HVALS', P .. 'flights:' .. me.id) or {}) do
    local write = cjson.decode(row)
    if not spared[write.id] and not holds_claim(write) then call('HDEL', P .. 'flights:' .. me.id, write.id) end
  end
  doubt_flights(me.id, spared)
  may_move_overrides = true
  -- A replica that had no room for all its keys still has every claim, so routes that refuse repeats go on.
  local lacks_keys = math.min(awaited_until(me.id) or 0, now + done.key_gap_lasts)
  if lacks_keys > math.max(now, tonumber(meta.lacks_keys or 0)) then set_meta('lacks_keys', number(lacks_keys)) end
  if done.gap_lasts > 0 then
    call('ZADD', P .. 'unrestored', 'XX', 'LT', number(now + done.gap_lasts), me.id)
  else
    stop_awaiting(me.id)
  end
end
