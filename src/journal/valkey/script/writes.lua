-- How a write begins, is in flight, and ends.

-- A repeat is told of at most this many other writes in flight with its key.
local MOST_FLIGHTS = 8

local function ids_in(text)
  return string.gmatch(text, string.rep('%x', #me.id))
end

-- Adds to `flights` the writes in flight, other than `id`, whose key has this hash and this value. Returns their ids.
-- Only a repeat pays for this: until there is one, the key's own value names its only write.
local function find_flights(hash, value, id, flights)
  local replicas, found = call('ZRANGE', P .. 'heard', 0, -1), ''
  local ids = (call('GET', P .. 'sharing:' .. hash) or '') .. (#value == #me.id and value or '')
  for other in ids_in(ids) do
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
      call('SET', key_name(hash), ending_in(old), 'KEEPTTL')
      call('PEXPIRE', key_name(hash), lasts, 'GT')
    end
  end
  -- If this replica is killed, the next may not come for days, so the claim lasts as long as a doubt.
  set_claim(write, 'in_flight', 0, me.keep_doubts)
  call('HSET', P .. 'flights:' .. me.id, write.id, row)
  return 'new\n' .. table.concat(flights, '\n')
end

-- Ends a write that leaves no doubt. Returns the write if it has made no payment and a repeat was refused because of
-- it, so that its replica can list it.
local function leave_flight(write, outcome)
  local is_awaited = outcome == 'not_made' and call('DEL', P .. 'awaited:' .. write.id) == 1
  local row = is_awaited and call('HGET', P .. 'flights:' .. me.id, write.id)
  call('HDEL', P .. 'flights:' .. me.id, write.id)
  return row
end

-- Notes that a repeat is refused because of the write in flight that has this id.
local function await_flight(id)
  call('SET', P .. 'awaited:' .. id, 1, 'PX', IN_FLIGHT)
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
  for _, claim in ipairs({ write.claim, unpack(checks.other_claims) }) do
    local holder = call('GET', P .. 'claim:' .. claim)
    local id = holder and string.sub(holder, 1, #write.id)
    -- This write holds its claim already if its batch is being sent again.
    if holder and id ~= write.id then
      if string.find(holder, ' in_flight ', 1, true) then await_flight(id) end
      return holder .. ' ' .. claim
    end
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
  local awaited = leave_flight(write, 'not_made')
  for _, hash in ipairs(write.keys) do
    if call('GET', key_name(hash)) == write.id then call('DEL', key_name(hash)) end
  end
  set_claim(write, nil)
  end_lost_write(write, 'not_made')
  return awaited
end

function operations.answered(arguments)
  local write, status, frees_key = unpack(arguments)
  local outcome = frees_key and 'not_made' or 'answered'
  local awaited = leave_flight(write, outcome)
  remember(write, not frees_key and 'answered', status)
  end_lost_write(write, outcome, status)
  return awaited
end

function operations.look_up(write, _, checks)
  local refusal = present(write.claim) and find_holder(write, checks)
  if refusal then return refusal end
  for _, hash in ipairs(write.keys) do
    local value = call('GET', key_name(hash))
    if value then
      local in_flight = find_flights(hash, value, write.id, {})
      for id in ids_in(in_flight) do await_flight(id) end
      return value == UNANSWERED and in_flight == '' and 'sent_unanswered' or 'sent_before'
    end
  end
  local _, keep = keep_times(write)
  return has_every_key(keep, checks and present(checks.key_age)) and 'new' or 'unchecked'
end
