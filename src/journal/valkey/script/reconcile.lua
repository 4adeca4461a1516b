-- How doubts end: turns to ask a handler, what has been learned, resolutions, and released keys.

-- Notes that the writes with this claim which began by `began` no longer hold it, and frees it if one of them does. The
-- note is for the replicas that have the claim in their own memory.
local function release_claim(claim, began)
  local holder = call('GET', P .. 'claim:' .. claim)
  if holder and time_in(holder) <= began then call('DEL', P .. 'claim:' .. claim) end
  local known = tonumber(call('GET', P .. 'released:' .. claim)) or 0
  call('SET', P .. 'released:' .. claim, number(math.max(began, known)), 'PX', with_margin(me.keep_doubts))
  set_meta('has_released', 1)
end

-- Returns the resolutions in a closed doubt's record. One that has only an outcome counts as having one resolution.
local function resolutions_in(stands)
  if is_open(stands) then return cjson.decode(stands).resolutions end
  return stands == 'merged' and {} or { { outcome = stands } }
end

local function is_same_resolution(offered, known)
  if known.time then return offered.time == known.time and offered.outcome == known.outcome end
  return verdict_of(offered.outcome) == verdict_of(known.outcome)
end

-- Stores a resolved doubt, and closes those that were merged into it. The first resolution to arrive stands, and only a
-- record that has it and adds a correction replaces it. Returns the record that stands, if that is another one.
function operations.resolve(doubt, record)
  local id, count = doubt.write.id, #doubt.resolutions
  local row, offered = call('HGET', P .. 'doubts', id), doubt.resolutions[count]
  local stands = row and not is_open(row) and (call('GET', P .. 'resolved:' .. id) or row)
  local earlier = stands and resolutions_in(stands) or {}
  local latest = earlier[#earlier]
  if latest and (count < #earlier or not is_same_resolution(doubt.resolutions[#earlier], latest)) then
    for _, other in ipairs(doubt.followers) do
      if call('ZSCORE', P .. 'changes', other) then call('ZADD', P .. 'changes', bump('changes'), other) end
    end
    return stands
  end
  if count > #earlier or not latest.time then
    -- With no row, this is a restore. A decline's claim then comes with the other claims, unless it has expired.
    if row or offered.outcome == 'made' then apply_outcome(doubt, offered.outcome) end
    if count > 1 and offered.outcome == 'not_made' and present(doubt.write.claim) then
      release_claim(doubt.write.claim, time_in(id))
    end
    put_closed_row(id, offered.outcome, record)
  end
  for _, other in ipairs(doubt.followers) do close_doubt(other, 'merged') end
end

local function is_later_check(check, other)
  if check.resolutions ~= other.resolutions then return check.resolutions > other.resolutions end
  return check.count > other.count or check.count == other.count and check.time > other.time
end

-- Merges news of a doubt into what is stored, as `FollowUp::merge` does. The write may not have become a doubt yet.
function operations.follow_up(arguments)
  local id, news = unpack(arguments)
  local name = P .. 'follow-up:' .. id
  local stored, row = call('GET', name), call('HGET', P .. 'doubts', id)
  if stored then
    local known = cjson.decode(stored)
    local has_later_check = present(news.last_check)
      and (not present(known.last_check) or is_later_check(news.last_check, known.last_check))
    local has_new_repeat = news.repeat_ended > known.repeat_ended or news.repeat_got_2xx and not known.repeat_got_2xx
    if not has_later_check and not has_new_repeat then return end
    if not has_later_check then news.last_check = known.last_check end
    news.repeat_ended = math.max(news.repeat_ended, known.repeat_ended)
    news.repeat_got_2xx = news.repeat_got_2xx or known.repeat_got_2xx
  end
  call('SET', name, cjson.encode(news), 'PX', row and me.keep_doubts or IN_FLIGHT)
  if row then put_doubt_row(id, row) end
end

-- Returns `new`, and then a line for each write in flight with one of a doubt's keys.
function operations.flights(arguments)
  local id, hashes = unpack(arguments)
  local flights = {}
  note_2xx(id)
  for _, hash in ipairs(hashes) do find_flights(hash, call('GET', key_name(hash)) or '', nil, flights) end
  return 'new\n' .. table.concat(flights, '\n')
end

-- Lets this replica POST a doubt to its handler, unless another is doing so or the rate limit has no turn. For the
-- latter it returns the microseconds to wait. Turns are spaced as in `Spacing::after_turn`.
function operations.take_turn(turn)
  local micros, pace = time[1] * 1000000 + time[2], P .. 'pace:' .. turn.rate
  local next_turn = tonumber(call('GET', pace)) or 0
  -- A turn that is further off than one interval comes from a clock that has stepped back.
  if next_turn > micros + turn.interval then next_turn = 0 end
  if next_turn > micros then return number(next_turn - micros) end
  if (tonumber(call('ZSCORE', P .. 'changes', turn.id)) or 0) > me.cursor then return 'changed' end
  local holder = call('GET', P .. 'asking:' .. turn.id)
  if holder and holder ~= me.id and not has_passed(call('ZSCORE', P .. 'heard', holder) or 0, LOST) then return 'taken' end
  call('SET', P .. 'asking:' .. turn.id, me.id, 'PX', turn.lasts)
  next_turn = math.max(next_turn, micros - turn.catch_up) + turn.interval
  call('SET', pace, number(next_turn), 'PX', number(turn.interval / 1000 + 1000))
  return 'granted'
end

function operations.end_turn(id)
  if call('GET', P .. 'asking:' .. id) == me.id then call('DEL', P .. 'asking:' .. id) end
end

-- Frees an answered write's claim, and returns its holder. `began` is set if the replica's own memory has a holder.
function operations.release(arguments)
  local claim, began = arguments[1], present(arguments[2])
  local holder = call('GET', P .. 'claim:' .. claim)
  if holder then
    local id = string.sub(holder, 1, #me.id)
    if string.find(holder, ' in_flight ', 1, true) or is_open(call('HGET', P .. 'doubts', id)) then
      return 'refused\n' .. holder
    end
    began = math.max(began or 0, time_in(id))
  end
  if began then release_claim(claim, began) end
  return holder
end

function operations.released_until(claim)
  return call('GET', P .. 'released:' .. claim)
end
