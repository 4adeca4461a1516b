-- Writes, their keys and claims, and the doubts that they leave.

-- A write may be in flight for this long, so its keys are kept for this long on top of their keep time.
local IN_FLIGHT = 600000
-- A repeat is told of at most this many other writes in flight with its key.
local MOST_FLIGHTS = 8

-- Returns how long a write's keys are kept, and how long its claim is. The previous release's writes don't say.
local function keep_times(write)
  local keep = write.keep
  if keep and keep.wanted > 0 then return keep.promised, keep.wanted end
  return me.keep, math.max(me.keep, me.claim_keep)
end

-- Keys expire by Valkey's wall clock. With an eighth more time, a step of up to that much expires none early.
local function with_margin(keep)
  return keep + math.floor(keep / 8)
end

-- Returns the time in an id, or in a claim's value, which begins with one.
local function time_in(id)
  return tonumber(string.sub(id, 1, 12), 16)
end

local function key_name(hash)
  return P .. 'key:' .. string.sub(hash, 1, 10)
end

local function holds_claim(write)
  local holder = present(write.claim) and call('GET', P .. 'claim:' .. write.claim)
  return holder and string.sub(holder, 1, #write.id) == write.id, holder
end

-- Updates the write's claim unless another write holds it. With no state, the claim is freed.
local function set_claim(write, state, status, lasts)
  local is_own, holder = holds_claim(write)
  if not present(write.claim) or (holder and not is_own) then return end
  if state then
    call('SET', P .. 'claim:' .. write.claim, table.concat({ write.id, state, present(status) or 0 }, ' '), 'PX', lasts)
  else
    call('DEL', P .. 'claim:' .. write.claim)
  end
end

-- Keeps the keys of a write that may have been sent, and updates its claim. The claim has its usual time unless
-- `claim_lasts` is given.
local function remember(write, state, status, claim_lasts)
  local key_keep, claim_keep = keep_times(write)
  for _, hash in ipairs(write.keys) do
    local name = key_name(hash)
    local old = call('SET', name, 1, 'KEEPTTL', 'GET')
    if old and old ~= write.id then
      -- Another route may keep the same key for longer.
      call('PEXPIRE', name, with_margin(key_keep), 'GT')
    else
      call('PEXPIRE', name, with_margin(key_keep))
    end
  end
  set_claim(write, state, status, claim_lasts or with_margin(claim_keep))
end

local function put_doubt_row(id, row)
  call('HSET', P .. 'doubts', id, row)
  call('ZADD', P .. 'changes', bump('changes'), id)
end

local function is_open(row)
  return row and string.sub(row, 1, 1) == '{'
end

-- Returns whether a doubt's write was refused unsent. Such a doubt neither takes nor frees a key.
local function is_refusal(doubt)
  return doubt.grounds.cause == 'key_unchecked' or doubt.grounds.cause == 'sent_before'
end

-- Gives a doubt's key and claim what its outcome calls for.
local function apply_outcome(doubt, outcome)
  if outcome == 'not_made' then
    set_claim(doubt.write, nil)
  elseif not is_refusal(doubt) then
    remember(doubt.write, 'answered', doubt.grounds.status, outcome == 'made' and me.keep_doubts or nil)
  end
end

-- The previous release reads only these two words in a closed row, so the real outcome is in a key of its own.
local function verdict_of(outcome)
  return outcome == 'not_made' and outcome or 'made'
end

-- Stores how a doubt ended. The row stays, so that every replica learns of it and none brings the doubt back.
local function put_closed_row(id, outcome, record)
  call('SET', P .. 'resolved:' .. id, record or outcome, 'PX', me.keep_doubts)
  call('ZREM', P .. 'open', id)
  call('ZREM', P .. 'refused', id)
  put_doubt_row(id, verdict_of(outcome))
  -- A merged doubt is backdated, so that a flood of repeats pushes out no other doubt's resolution.
  call('ZADD', P .. 'closed', outcome == 'merged' and now - me.keep_doubts + DAY or now, id)
end

-- Closes an open doubt with no record, or keeps a write from becoming one.
local function close_doubt(id, outcome)
  local row = call('HGET', P .. 'doubts', id)
  if row and not is_open(row) then return end
  if row then apply_outcome(cjson.decode(row), outcome) end
  put_closed_row(id, outcome)
end

-- Ranks two copies of one doubt, as mirror.rs does.
local function detail(doubt)
  return (doubt.grounds.cause == 'replica_lost' and 0 or 2) + (present(doubt.write.fingerprint) and 1 or 0)
end

-- Turns a write in flight on `replica` into a doubt.
local function add_doubt(row, replica)
  local doubt = cjson.decode(row)
  local write, old = doubt.write, call('HGET', P .. 'doubts', doubt.write.id)
  call('HDEL', P .. 'flights:' .. replica, write.id)
  if old and not is_open(old) then return put_doubt_row(write.id, old) end
  if old and detail(doubt) <= detail(cjson.decode(old)) then
    -- Eviction may have taken the list by which replicas find the doubt.
    if not call('ZSCORE', P .. 'changes', write.id) then put_doubt_row(write.id, old) end
    return
  end
  -- The previous release closes every doubt in this set when any write with the key succeeds. It may have added this one.
  if old and write.keys[1] then
    local scope = table.concat({ write.keys[1], write.upstream, write.route, present(write.tenant) or '' }, '/')
    call('SREM', P .. 'doubted:' .. string.sub(redis.sha1hex(scope), 1, 12), write.id)
  end
  if not is_refusal(doubt) then remember(write, 'in_doubt', doubt.grounds.status, me.keep_doubts) end
  call('ZADD', P .. (is_refusal(doubt) and 'refused' or 'open'), time_in(write.id), write.id)
  put_doubt_row(write.id, row)
end

-- Turns a replica's writes in flight into doubts, except those whose ids are in `spared`.
local function doubt_flights(replica, spared)
  local flights = call('HGETALL', P .. 'flights:' .. replica)
  for index = 1, #flights, 2 do
    if not spared[flights[index]] then
      add_doubt('{"write":' .. flights[index + 1] .. ',"grounds":{"cause":"replica_lost"}}', replica)
    end
  end
end

-- Adds to `flights` the writes in flight, other than `id`, whose key has this hash and this value. Returns their ids.
-- Only a repeat pays for this: until there is one, the key's own value names its only write.
local function find_flights(hash, value, id, flights)
  local replicas, found = call('ZRANGE', P .. 'heard', 0, -1), ''
  local ids = (call('GET', P .. 'sharing:' .. hash) or '') .. (#value == #me.id and value or '')
  for other in string.gmatch(ids, string.rep('%x', #me.id)) do
    for _, replica in ipairs(replicas) do
      local row = other ~= id and #flights < MOST_FLIGHTS and call('HGET', P .. 'flights:' .. replica, other)
      if row then flights[#flights + 1], found = row, found .. other end
    end
  end
  return found
end

-- Records a write as in flight. Returns `new`, and then a line for each other write in flight with one of its keys.
-- A key's value is the id of its only write while that is in flight, so that the key can go if that write isn't sent.
local function enter(write, row)
  local flights, lasts = {}, with_margin((keep_times(write)))
  for _, hash in ipairs(write.keys) do
    local old = call('SET', key_name(hash), write.id, 'NX', 'GET', 'PX', lasts + IN_FLIGHT)
    if old and old ~= write.id then
      call('SET', P .. 'sharing:' .. hash, write.id .. find_flights(hash, old, write.id, flights), 'PX', IN_FLIGHT)
      call('SET', key_name(hash), 1, 'KEEPTTL')
      call('PEXPIRE', key_name(hash), lasts, 'GT')
    end
  end
  -- If this replica is killed, the next may not come for days, so the claim lasts as long as a doubt.
  set_claim(write, 'in_flight', 0, me.keep_doubts)
  call('HSET', P .. 'flights:' .. me.id, write.id, row)
  return 'new\n' .. table.concat(flights, '\n')
end

-- Ends a write that leaves no doubt. If the fleet had taken it for lost, that doubt is closed.
local function leave_flight(write, outcome)
  call('HDEL', P .. 'flights:' .. me.id, write.id)
  if is_open(call('HGET', P .. 'doubts', write.id)) then close_doubt(write.id, outcome) end
end

-- Notes that a route's claims may be made in this scope for a while. The set outlasts its last scope.
local function keep_scope(route, scope, lasts)
  local name = P .. 'scopes:' .. route
  call('ZADD', name, 'GT', number(now + lasts), scope)
  call('ZREMRANGEBYSCORE', name, '-inf', now)
  if call('PEXPIRE', name, lasts, 'GT') == 0 then call('PEXPIRE', name, lasts, 'NX') end
end

-- Returns a line for each of a route's scopes that is not among those `checked`, or nil if there is none. A second result
-- says until when the first of the checked scopes is kept.
local function unchecked_scopes(route, checked)
  local is_checked, lines, first_until = {}, { 'scopes', route }, 0
  for _, scope in ipairs(checked) do is_checked[scope] = true end
  local scopes = call('ZRANGE', P .. 'scopes:' .. route, now, '+inf', 'BYSCORE', 'WITHSCORES')
  for index = 1, #scopes, 2 do
    local scope, ends = scopes[index], tonumber(scopes[index + 1])
    if scope == checked[1] then first_until = ends end
    if not is_checked[scope] then lines[#lines + 1] = number(ends - now) .. ' ' .. scope end
  end
  return lines[3] and table.concat(lines, '\n'), first_until
end

-- Returns the holder and the name of the write's claim in any of its route's scopes, or else what `unchecked_scopes` does.
local function find_holder(write, checks)
  local is_own, holder = holds_claim(write)
  if holder and not is_own then return holder .. ' ' .. write.claim end
  for _, claim in ipairs(checks.other_claims) do
    -- Two scopes can give the same claim, which this write holds already if its batch is being sent again.
    holder = claim ~= write.claim and call('GET', P .. 'claim:' .. claim)
    if holder then return holder .. ' ' .. claim end
  end
  return unchecked_scopes(write.route, checks.scopes)
end

function operations.begin(write, row, checks)
  if present(write.claim) then
    local refusal, scope_until = find_holder(write, checks)
    if refusal then return refusal end
    local _, keep = keep_times(write)
    local gap = claim_gap(keep, present(checks.key_age))
    if not is_warm or gap and is_young(gap) then return 'wait' end
    if gap then return 'unchecked' end
    local needed = with_margin(me.keep_doubts)
    if scope_until < now + needed then keep_scope(write.route, checks.scopes[1], needed + DAY) end
  end
  return enter(write, row)
end

function operations.not_sent(write)
  leave_flight(write, 'not_made')
  for _, hash in ipairs(write.keys) do
    if call('GET', key_name(hash)) == write.id then call('DEL', key_name(hash)) end
  end
  set_claim(write, nil)
end

function operations.answered(arguments)
  local write, status, frees_key = unpack(arguments)
  leave_flight(write, frees_key and 'not_made' or 'answered')
  remember(write, not frees_key and 'answered', status)
end

function operations.doubt(arguments)
  local row, merged = unpack(arguments)
  add_doubt(row, me.id)
  for _, id in ipairs(merged) do close_doubt(id, 'merged') end
end

function operations.close(arguments)
  close_doubt(unpack(arguments))
end

function operations.look_up(write, _, checks)
  local refusal = present(write.claim) and find_holder(write, checks)
  if refusal then return refusal end
  for _, hash in ipairs(write.keys) do
    if call('EXISTS', key_name(hash)) == 1 then return 'sent_before' end
  end
  local _, keep = keep_times(write)
  return has_every_key(keep, checks and present(checks.key_age)) and 'new' or 'unchecked'
end
