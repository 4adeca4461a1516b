-- One exchange between a replica and Valkey. docs/valkey-format.md describes the keys, all in KEYS[1]'s hash slot.
-- ARGV[1] says who is asking. The rest are pairs of an operation and its JSON. Each may be repeated, and does no harm then.

local FORMAT = '1'
-- In milliseconds. A replica makes an exchange four times a second.
local OUT_OF_TOUCH, LOST, GONE = 1000, 3000, 300000
-- Long enough for the other replicas to learn of a newcomer, or to say what they remember after a loss.
local SETTLE = 600
-- Long enough to hear from a replica that started while Valkey was away.
local REGROUP = 400
-- On top of keep_keys, for as long as a write may be in flight.
local IN_FLIGHT = 600000
local CHANGES_AN_EXCHANGE = 500

local call, null = redis.call, cjson.null
local META = KEYS[1]
local P = string.sub(META, 1, -5)
local me = cjson.decode(ARGV[1])
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function number(value)
  return string.format('%.0f', value)
end

local function present(value)
  if value ~= null then return value end
end

local meta = {}
local fields = call('HGETALL', META)
for index = 1, #fields, 2 do meta[fields[index]] = fields[index + 1] end
if meta.format and meta.format ~= FORMAT then
  return redis.error_reply('FORMAT the fleet has format ' .. meta.format .. ', and this release reads ' .. FORMAT)
end

local function set_meta(field, value)
  meta[field] = value
  call('HSET', META, field, value)
end

local function bump(field)
  meta[field] = call('HINCRBY', META, field, 1)
  return meta[field]
end

-- An exchange that was given up on may still arrive, after its repeat and what followed that.
local fence = call('HGET', P .. 'fences', me.id)
if fence and string.sub(fence, 1, #me.run) == me.run and tonumber(string.sub(fence, #me.run + 1)) > me.number then
  return redis.error_reply('STALE a later exchange came first')
end
-- The first write, so that a full or read-only Valkey refuses the whole exchange.
call('HSET', P .. 'fences', me.id, me.run .. number(me.number))

-- The replicas ---------------------------------------------------------------------------------------------------------

local function get_member(id)
  local row = call('HGET', P .. 'replicas', id)
  return row and cjson.decode(row)
end

local function put_member(member)
  call('HSET', P .. 'replicas', member.id, cjson.encode(member))
  if member.left then
    call('ZADD', P .. 'left', member.left, member.id)
    call('ZREM', P .. 'heard', member.id)
    call('ZREM', P .. 'in-touch', member.id)
    call('HDEL', P .. 'status', member.id)
  else
    call('ZREM', P .. 'left', member.id)
    call('ZADD', P .. 'heard', now, member.id)
    call('ZADD', P .. 'in-touch', 'NX', now, member.id)
  end
  bump('version')
end

-- Until its keys would have expired anyway, nothing is proved by their absence.
local function await_restore(member, lost_at)
  call('ZADD', P .. 'unrestored', math.min(member.left or lost_at, lost_at) + me.keep, member.id)
end

-- Each of these changes with a restart, a promotion or an eviction. A marker key would outlive all three.
if me.needs_proof or not meta.epoch then
  local info = call('INFO', 'server', 'replication', 'stats')
  local server = ''
  for _, field in ipairs({ 'run_id', 'master_replid2', 'evicted_keys' }) do
    server = server .. (string.match(info, '\n' .. field .. ':(%w+)') or '') .. ' '
  end
  if server ~= meta.server then
    set_meta('format', FORMAT)
    set_meta('server', server)
    set_meta('began', number(now))
    set_meta('epoch', number(now) .. '-' .. me.run .. number(me.number))
    -- Eviction may have taken the counter, and left what it had counted.
    set_meta('changes', call('ZRANGE', P .. 'changes', -1, -1, 'WITHSCORES')[2] or 0)
    for _, row in ipairs(call('HVALS', P .. 'replicas')) do await_restore(cjson.decode(row), now) end
    bump('version')
  end
end

local member = get_member(me.id)
-- Up to its goodbye, Valkey has all that it sent, unless that was lost since.
local complete_until = member and member.goodbye and not call('ZSCORE', P .. 'unrestored', me.id) and member.goodbye or 0
if not member or member.left or member.name ~= me.name then
  if not member and me.has_history then await_restore({ id = me.id }, now) end
  member = { id = me.id, name = me.name, joined = member and member.joined or now }
  put_member(member)
  if me.has_worked_alone then call('ZADD', P .. 'in-touch', 0, me.id) end
end
call('ZADD', P .. 'heard', now, me.id)
-- As of when it was sent: an exchange that was held up says nothing of the writes that went ahead meanwhile.
if me.is_in_touch and me.epoch == meta.epoch then
  call('ZADD', P .. 'in-touch', math.min(now, me.sent_at), me.id)
end

local is_settled = now >= math.max(tonumber(meta.began), member.joined or 0) + SETTLE

local function has_every_claim()
  return me.needs_proof and is_settled and call('ZCOUNT', P .. 'unrestored', now, '+inf') == 0
end

-- A replica that is out of touch goes on sending. If this one was out of touch just now, the others may well have been.
local function has_every_key()
  local since = now - math.min(OUT_OF_TOUCH, me.in_touch_for)
  return me.in_touch_for >= REGROUP and now >= tonumber(meta.regrouped or 0) and has_every_claim()
    and now >= tonumber(meta.lacks_keys or 0)
    and call('ZCOUNT', P .. 'in-touch', '-inf', '(' .. number(since)) == 0
end

-- Writes and doubts ----------------------------------------------------------------------------------------------------

local function key_name(hash)
  return P .. 'key:' .. string.sub(hash, 1, 10)
end

-- A final answer settles the earlier writes that have the same scope.
local function scope(write)
  local parts = { write.keys[1], write.upstream, write.route, present(write.tenant) or '' }
  return string.sub(redis.sha1hex(table.concat(parts, '/')), 1, 12)
end

-- A claim marks a gateway that honours no key, where each write is a payment of its own.
local function has_scope(write)
  return write.keys[1] and not present(write.claim)
end

local function holds_claim(write)
  local holder = present(write.claim) and call('GET', P .. 'claim:' .. write.claim)
  return holder and string.sub(holder, 1, #write.id) == write.id, holder
end

-- With no state, it frees the claim.
local function set_claim(write, state, status, lasts)
  local is_own, holder = holds_claim(write)
  if not present(write.claim) or (holder and not is_own) then return end
  if state then
    call('SET', P .. 'claim:' .. write.claim, table.concat({ write.id, state, present(status) or 0 }, ' '), 'PX', lasts)
  else
    call('DEL', P .. 'claim:' .. write.claim)
  end
end

-- A key's value is the id of its only write while that is in flight, the scope and id of its latest final answer, or 1.
local function remember_keys(write, is_final)
  for index, hash in ipairs(write.keys) do
    local value = is_final and index == 1 and scope(write) .. write.id or call('GET', key_name(hash))
    call('SET', key_name(hash), value and #value > #write.id and value or 1, 'PX', me.keep)
  end
end

local function put_doubt_row(id, row)
  call('HSET', P .. 'doubts', id, row)
  call('ZADD', P .. 'changes', bump('changes'), id)
end

local function is_open(row)
  return row and string.sub(row, 1, 1) == '{'
end

-- The row stays, so that every replica learns of it, and none brings the doubt back.
local function close_doubt(id, verdict, even_if_unknown)
  local row = call('HGET', P .. 'doubts', id)
  if is_open(row) then
    local doubt = cjson.decode(row)
    if doubt.write.keys[1] then call('SREM', P .. 'doubted:' .. scope(doubt.write), id) end
    remember_keys(doubt.write)
    set_claim(doubt.write, verdict == 'made' and 'answered', doubt.grounds.status, me.keep)
    call('ZREM', P .. 'open', id)
  elseif row or not even_if_unknown then
    return
  end
  put_doubt_row(id, verdict)
  call('ZADD', P .. 'closed', now, id)
end

local function add_doubt(row, doubt, replaces)
  local write, old = doubt.write, call('HGET', P .. 'doubts', doubt.write.id)
  if is_open(old) and (old == row or not replaces) then
    -- Eviction may have taken the list by which replicas find it.
    if not call('ZSCORE', P .. 'changes', write.id) then put_doubt_row(write.id, old) end
    return
  end
  if old and not is_open(old) then return put_doubt_row(write.id, old) end
  remember_keys(write)
  set_claim(write, 'in_doubt', doubt.grounds.status, me.keep + IN_FLIGHT)
  if has_scope(write) then
    local payment, latest = scope(write), call('GET', key_name(write.keys[1]))
    if string.sub(latest, 1, #payment) == payment and string.sub(latest, #payment + 1) > write.id then
      return close_doubt(write.id, 'made', true)
    end
    call('SADD', P .. 'doubted:' .. payment, write.id)
    call('PEXPIRE', P .. 'doubted:' .. payment, me.keep_doubts)
  end
  call('ZADD', P .. 'open', tonumber(string.sub(write.id, 1, 12), 16), write.id)
  put_doubt_row(write.id, row)
end

-- What a replica had in flight is in doubt, but for the ids in `spared`.
local function doubt_flights(id, spared)
  local flights = call('HGETALL', P .. 'flights:' .. id)
  for index = 1, #flights, 2 do
    if not spared[flights[index]] then
      local row = '{"write":' .. flights[index + 1] .. ',"grounds":{"cause":"replica_lost"}}'
      add_doubt(row, cjson.decode(row))
      call('HDEL', P .. 'flights:' .. id, flights[index])
    end
  end
end

local function enter(row, write)
  for _, hash in ipairs(write.keys) do
    local old = call('SET', key_name(hash), write.id, 'NX', 'GET', 'PX', me.keep + IN_FLIGHT)
    if old and old ~= write.id then
      call('SET', key_name(hash), #old > #write.id and old or 1, 'KEEPTTL')
      call('PEXPIRE', key_name(hash), me.keep, 'GT')
    end
  end
  set_claim(write, 'in_flight', 0, me.keep + IN_FLIGHT)
  call('HSET', P .. 'flights:' .. me.id, write.id, row)
end

-- A write that is not in flight here was taken for lost, or began while Valkey was away.
local function leave_flight(write, verdict)
  if call('HDEL', P .. 'flights:' .. me.id, write.id) == 0 then close_doubt(write.id, verdict) end
end

local function forget_oldest(set, most, older_than)
  local surplus = math.max(call('ZCARD', P .. set) - most, call('ZCOUNT', P .. set, '-inf', older_than))
  if surplus > 0 then
    for _, id in ipairs(call('ZRANGE', P .. set, 0, math.min(surplus, CHANGES_AN_EXCHANGE) - 1)) do
      call('ZREM', P .. set, id)
      call('ZREM', P .. 'changes', id)
      call('HDEL', P .. 'doubts', id)
    end
  end
end

local function retire(id, goodbye)
  local gone = get_member(id) or { id = id, name = '' }
  gone.left, gone.goodbye = now, goodbye
  doubt_flights(id, {})
  put_member(gone)
end

-- The operations -------------------------------------------------------------------------------------------------------

local operations = {}

function operations.begin(write, row)
  if present(write.claim) then
    local is_own, holder = holds_claim(write)
    if holder and not is_own then return holder end
    if not has_every_claim() then return 'unchecked' end
  end
  enter(row, write)
  return 'new'
end

function operations.not_sent(write)
  leave_flight(write, 'not_made')
  for _, hash in ipairs(write.keys) do
    if call('GET', key_name(hash)) == write.id then call('DEL', key_name(hash)) end
  end
  set_claim(write, nil)
end

function operations.answered(answer)
  local write = answer.write
  leave_flight(write, answer.frees_claim and 'not_made' or 'made')
  local settles = answer.is_final and has_scope(write)
  remember_keys(write, settles)
  set_claim(write, not answer.frees_claim and 'answered', answer.status, me.keep)
  if settles then
    for _, id in ipairs(call('SMEMBERS', P .. 'doubted:' .. scope(write))) do
      if id < write.id then close_doubt(id, 'made') end
    end
  end
end

function operations.doubt(doubt, row)
  call('HDEL', P .. 'flights:' .. me.id, doubt.write.id)
  add_doubt(row, doubt, true)
end

-- Gives the verdict that stands, if that is the other one.
function operations.resolve(resolution)
  local verdict = resolution.was_made and 'made' or 'not_made'
  close_doubt(resolution.id, verdict, true)
  local stands = call('HGET', P .. 'doubts', resolution.id)
  if stands ~= verdict then return stands end
end

function operations.look_up(write)
  local is_own, holder = holds_claim(write)
  if holder and not is_own then return holder end
  for _, hash in ipairs(write.keys) do
    if call('EXISTS', key_name(hash)) == 1 then return 'sent_before' end
  end
  return has_every_key() and 'new' or 'unchecked'
end

function operations.order(order, row)
  local route = order.route .. '/' .. order.upstream
  local old = call('HGET', P .. 'orders', route)
  if not old or cjson.decode(old).id < order.id then
    call('HSET', P .. 'orders', route, row)
    bump('version')
  end
end

function operations.accept_gap()
  set_meta('accepted', meta.epoch)
  set_meta('lacks_keys', 0)
  -- They still have to restore, should they come back.
  for _, id in ipairs(call('ZRANGE', P .. 'unrestored', 0, -1)) do
    local absent = get_member(id)
    if absent and absent.goodbye then
      absent.goodbye = nil
      put_member(absent)
    end
  end
  call('DEL', P .. 'unrestored')
  for _, id in ipairs(call('ZRANGE', P .. 'heard', '-inf', now - OUT_OF_TOUCH, 'BYSCORE')) do retire(id) end
end

function operations.status(_, row)
  call('HSET', P .. 'status', me.id, row)
end

function operations.replicas()
  local rows = {}
  local function list(id, heard)
    local is_in_touch = now - (call('ZSCORE', P .. 'in-touch', id) or 0) <= OUT_OF_TOUCH
    local is_awaited = tonumber(call('ZSCORE', P .. 'unrestored', id) or 0) >= now
    local known = get_member(id) or {}
    rows[#rows + 1] = string.format('{"name":%s,"in_touch":%s,"awaited":%s,"last_heard_ms":%.0f,%s',
      cjson.encode(known.name or ''), tostring(is_in_touch), tostring(is_awaited),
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
function operations.pool(exchange)
  local micros, latest = time[1] * 1000000 + time[2], tonumber(meta.pooled or 0)
  local lines = { '' }
  local cursor = tonumber(exchange.cursor)
  if cursor ~= latest then
    local since = '(' .. number(math.max(cursor < latest and cursor or 0, micros - exchange.lasts * 1000))
    for _, line in ipairs(call('ZRANGE', P .. 'pool', since, '+inf', 'BYSCORE')) do
      if not string.find(line, me.id, 1, true) then lines[#lines + 1] = line end
    end
  end
  for _, value in ipairs(exchange.values) do
    latest = math.max(latest + 1, micros)
    call('ZADD', P .. 'pool', number(latest), table.concat({ number(latest), me.id, value }, ' '))
  end
  if exchange.values[1] then
    set_meta('pooled', number(latest))
    call('ZREMRANGEBYSCORE', P .. 'pool', '-inf', number(micros - exchange.lasts * 1000))
    call('PEXPIRE', P .. 'pool', exchange.lasts)
  end
  lines[1] = table.concat({ number(latest), call('ZCOUNT', P .. 'heard', now - LOST, '+inf'), number(micros) }, ' ')
  return table.concat(lines, '\n')
end

function operations.goodbye(own_time)
  if me.epoch ~= meta.epoch then return end
  retire(me.id, own_time)
  -- It was held up, so the replica may have started again meanwhile.
  if now - me.sent_at > OUT_OF_TOUCH / 2 then set_meta('regrouped', number(now + REGROUP)) end
end

function operations.heartbeat()
  -- After Valkey's own absence, every replica looks lost to the first that is back.
  if me.in_touch_for >= LOST then
    local silent = call('ZRANGE', P .. 'heard', '-inf', now - LOST, 'BYSCORE', 'WITHSCORES')
    for index = 1, #silent, 2 do
      if now - silent[index + 1] > GONE then retire(silent[index]) else doubt_flights(silent[index], {}) end
    end
  end
  if now >= tonumber(meta.tidied or 0) + OUT_OF_TOUCH then
    set_meta('tidied', number(now))
    for _, id in ipairs(call('ZRANGE', P .. 'left', '-inf', now - me.keep, 'BYSCORE')) do
      call('ZREM', P .. 'left', id)
      call('HDEL', P .. 'replicas', id)
      call('HDEL', P .. 'fences', id)
      bump('version')
    end
    call('ZREMRANGEBYSCORE', P .. 'unrestored', '-inf', now)
    forget_oldest('open', me.most_open, now - me.keep_doubts)
    forget_oldest('closed', me.most_closed, now - me.keep_doubts)
  end
  return has_every_key() and 'new' or 'unchecked'
end

-- Restoring: a replica gives Valkey all that it knows, as it starts and after a loss. ----------------------------------

function operations.restore_members(members)
  local lost_at = tonumber(meta.began)
  for _, other in ipairs(members) do
    other.left = present(other.left)
    if meta.accepted ~= meta.epoch and now < lost_at + me.keep and not get_member(other.id) then
      put_member(other)
      await_restore(other, lost_at)
    end
  end
end

operations.restore_order = operations.order

function operations.restore_flight(write, row)
  enter(row, write)
end

function operations.restore_doubt(doubt, row)
  call('HDEL', P .. 'flights:' .. me.id, doubt.write.id)
  add_doubt(row, doubt)
end

function operations.restore_keys(batch)
  for _, hash in ipairs(batch.items) do
    local old = call('SET', key_name(hash), 1, 'NX', 'GET', 'PX', batch.lasts)
    -- The write in flight is not its only one after all.
    if old and #old == #me.id then call('SET', key_name(hash), 1, 'KEEPTTL') end
  end
end

function operations.restore_claims(batch)
  for _, claim in ipairs(batch.items) do
    local name = P .. 'claim:' .. claim[1]
    local holder = call('SET', name, claim[2], 'NX', 'GET', 'PX', batch.lasts)
    -- Any other holder may yet free it.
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
  -- A replica that had no room for all its keys still has every claim, so routes that refuse repeats go on.
  local awaited_until = tonumber(call('ZSCORE', P .. 'unrestored', me.id) or 0)
  local lacks_keys = math.min(awaited_until, now + done.key_gap_lasts)
  if lacks_keys > math.max(now, tonumber(meta.lacks_keys or 0)) then set_meta('lacks_keys', number(lacks_keys)) end
  if done.gap_lasts > 0 then
    call('ZADD', P .. 'unrestored', 'XX', 'LT', now + done.gap_lasts, me.id)
  else
    call('ZREM', P .. 'unrestored', me.id)
  end
end

local results = {}
for index = 2, #ARGV, 2 do
  results[#results + 1] = operations[ARGV[index]](cjson.decode(ARGV[index + 1]), ARGV[index + 1]) or ''
end

-- What the replica has yet to learn --------------------------------------------------------------------------------------

local is_same_epoch = me.seen_epoch == meta.epoch
local cursor, changes = is_same_epoch and me.cursor or 0, {}
local latest = tonumber(meta.changes or 0)
if cursor < latest then
  local ids = call('ZRANGE', P .. 'changes', cursor + 1, '+inf', 'BYSCORE', 'LIMIT', 0, CHANGES_AN_EXCHANGE, 'WITHSCORES')
  for index = 1, #ids, 2 do
    changes[#changes + 1] = ids[index]
    changes[#changes + 1] = call('HGET', P .. 'doubts', ids[index]) or ''
  end
  cursor = #ids < 2 * CHANGES_AN_EXCHANGE and latest or tonumber(ids[#ids])
end
local version, members, orders = tonumber(meta.version), {}, {}
if not is_same_epoch or version ~= me.version then
  members, orders = call('HVALS', P .. 'replicas'), call('HVALS', P .. 'orders')
end
return {
  meta.epoch, now, complete_until, version, cursor, cursor < latest and 1 or 0, is_settled and 1 or 0,
  results, changes, members, orders,
}
