-- The heartbeat and what it tidies, a replica's departure, and what operators and gossip ask for.

local CHANGES_PER_BATCH = 500
-- Past this many, the members that left first are merged into one, so that frequent Jobs don't swell the roster.
local MOST_DEPARTED = 200
local EARLIER_MEMBERS = string.rep('0', #me.id)

local function retire(id)
  local gone = get_member(id) or { id = id, name = '' }
  gone.left = now
  doubt_flights(id, {})
  put_member(gone)
  may_move_overrides = true
end

local function give_up_silent_members()
  local silent = call('ZRANGE', P .. 'heard', '-inf', now - LOST, 'BYSCORE', 'WITHSCORES')
  for index = 1, #silent, 2 do
    local id = silent[index]
    local other = get_member(id)
    -- The previous release, whose members have no `keep`, would come back without clearing the mark.
    if other and other.keep and not other.silent then
      other.silent, may_move_overrides = now, true
      save_member(other)
    end
    if now - silent[index + 1] > GONE and me.answered_for >= LOST then retire(id) else doubt_flights(id, {}) end
  end
end

local function merge_into_earlier_members(gone)
  local earlier = get_member(EARLIER_MEMBERS) or { id = EARLIER_MEMBERS, name = 'earlier replicas', left = 0 }
  earlier.left, earlier.keep = math.max(earlier.left, gone.left), math.max(earlier.keep or 0, keep_of(gone))
  put_member(earlier)
  local ends = awaited_until(gone.id)
  if ends then
    await_restore(earlier, ends - earlier.keep, lost_period(gone.id))
    call('HDEL', P .. 'whole', EARLIER_MEMBERS)
  end
  forget_member(gone.id)
end

local function forget_departed_members()
  local departed = call('ZRANGE', P .. 'left', 0, -1, 'WITHSCORES')
  for index = 1, #departed, 2 do
    local id = departed[index]
    local gone = get_member(id)
    if not gone or departed[index + 1] + keep_of(gone) < now and not awaited_until(id) then
      forget_member(id)
    elseif index < #departed - 2 * MOST_DEPARTED and id ~= EARLIER_MEMBERS and gone.left then
      merge_into_earlier_members(gone)
    end
  end
  for _, id in ipairs(call('ZRANGE', P .. 'unrestored', '-inf', '(' .. number(now), 'BYSCORE')) do stop_awaiting(id) end
end

-- Removes the oldest doubts of a set with no verdict. An open one's key stays taken for its usual time.
local function forget_oldest(set, most, older_than)
  local surplus = math.max(call('ZCARD', P .. set) - most, call('ZCOUNT', P .. set, '-inf', older_than))
  if surplus == 0 then return end
  for _, id in ipairs(call('ZRANGE', P .. set, 0, math.min(surplus, CHANGES_PER_BATCH) - 1)) do
    local row = call('HGET', P .. 'doubts', id)
    local doubt = is_open(row) and cjson.decode(row)
    if doubt and not is_refusal(doubt) then remember(doubt.write, 'in_doubt', doubt.grounds.status) end
    call('ZREM', P .. set, id)
    call('ZREM', P .. 'changes', id)
    call('HDEL', P .. 'doubts', id)
    call('DEL', P .. 'resolved:' .. id, P .. 'follow-up:' .. id)
  end
end

-- Notes that Valkey has all that the replica had recorded by some time, so that its next restore can begin there.
local function note_completeness()
  if present(me.complete_until) and me.epoch == meta.epoch then
    call('HSET', P .. 'complete', me.id, number(me.complete_until))
  end
end

local function describe(gap)
  return gap and table.concat({ number(gap.from), number(gap.to), number(gap.ends) }, ' ') or ''
end

-- Returns the gap in the keys of a replica that has gone silent, and may still be sending writes.
local function silence_gap()
  local last_heard = tonumber(call('ZRANGE', P .. 'heard', 0, 0, 'WITHSCORES')[2])
  if last_heard and last_heard <= now - DISCONNECTED then
    return { from = last_heard, to = now, ends = last_heard + GONE }
  end
end

-- Returns whether Valkey has every key, and then a line for each of the three kinds of gap.
function operations.heartbeat()
  -- After Valkey's own absence, every replica looks lost to the first that is back. One that is starting can't wait that
  -- long, because it must list the writes of a killed predecessor before it serves.
  if me.answered_for >= (me.is_starting and REGROUP or LOST) then give_up_silent_members() end
  if is_warm and has_passed(meta.tidied, DISCONNECTED) then
    if me.reads_info then set_meta('tidied_before', meta.tidied or 0) end
    set_meta('tidied', number(now))
    forget_departed_members()
    -- A doubt expires here only after it has on this replica, so no single clock can delete it.
    local expired = number(math.min(now - me.keep_doubts, me.doubts_kept_since - 1))
    forget_oldest('open', me.most_open, expired)
    forget_oldest('refused', math.max(me.most_open - call('ZCARD', P .. 'open'), 0), expired)
    forget_oldest('closed', me.most_closed, number(now - me.keep_doubts))
  end
  note_completeness()
  local verdict = has_every_key(me.longest_keep) and 'new' or 'unchecked'
  return table.concat({ verdict, describe(claim_gap(me.longest_keep)), describe(key_gap()), describe(silence_gap()) }, '\n')
end

function operations.clean_exit()
  if me.epoch ~= meta.epoch then return end
  note_completeness()
  retire(me.id)
  -- If this batch was delayed, the replica may have started again meanwhile.
  if now - me.sent_at > DISCONNECTED / 2 then set_meta('regrouped', number(now + REGROUP)) end
  return 'left'
end

function operations.accept_gap()
  set_meta('accepted', meta.epoch)
  set_meta('accepted_at', number(now))
  set_meta('lacks_keys', 0)
  -- The previous release takes `goodbye` to mean that it need not restore what came before.
  for _, id in ipairs(call('ZRANGE', P .. 'unrestored', 0, -1)) do
    local absent = get_member(id)
    if absent and absent.goodbye then
      absent.goodbye = nil
      save_member(absent)
    end
  end
  call('DEL', P .. 'unrestored', P .. 'lost', P .. 'whole')
  for _, id in ipairs(call('ZRANGE', P .. 'heard', '-inf', now - DISCONNECTED, 'BYSCORE')) do retire(id) end
end

function operations.status(_, row)
  call('HSET', P .. 'status', me.id, row)
end

function operations.replicas()
  local rows = {}
  local function list(id, heard)
    local is_connected = now - (call('ZSCORE', P .. 'in-touch', id) or 0) <= DISCONNECTED
    local is_awaited = awaited_until(id) ~= nil
    local known = get_member(id) or {}
    rows[#rows + 1] = string.format('{"name":%s,"in_touch":%s,"awaited":%s,"last_heard_ms":%.0f,%s',
      cjson.encode(known.name or ''), tostring(is_connected), tostring(is_awaited),
      math.max(now - (heard or known.left or now), 0),
      string.sub(call('HGET', P .. 'status', id) or '{"routes":{}}', 2))
  end
  for _, id in ipairs(call('ZRANGE', P .. 'heard', 0, -1)) do list(id, call('ZSCORE', P .. 'heard', id)) end
  for _, id in ipairs(call('ZRANGE', P .. 'unrestored', now, '+inf', 'BYSCORE')) do
    if not call('ZSCORE', P .. 'heard', id) then list(id) end
  end
  return '[' .. table.concat(rows, ',') .. ']'
end

-- Values are numbered by the time in microseconds, which gives their age too, and survives a loss.
function operations.gossip(round)
  local micros, latest = time[1] * 1000000 + time[2], tonumber(meta.pooled or 0)
  local lines = { '' }
  local cursor = tonumber(round.cursor)
  if cursor ~= latest then
    local since = '(' .. number(math.max(cursor < latest and cursor or 0, micros - round.lasts * 1000))
    for _, line in ipairs(call('ZRANGE', P .. 'pool', since, '+inf', 'BYSCORE')) do
      if not string.find(line, me.id, 1, true) then lines[#lines + 1] = line end
    end
  end
  for _, value in ipairs(round.values) do
    latest = math.max(latest + 1, micros)
    call('ZADD', P .. 'pool', number(latest), table.concat({ number(latest), me.id, value }, ' '))
  end
  if round.values[1] then
    set_meta('pooled', number(latest))
    call('ZREMRANGEBYSCORE', P .. 'pool', '-inf', number(micros - round.lasts * 1000))
    call('PEXPIRE', P .. 'pool', round.lasts)
  end
  lines[1] = table.concat({ number(latest), call('ZCOUNT', P .. 'heard', now - LOST, '+inf'), number(micros) }, ' ')
  return table.concat(lines, '\n')
end
