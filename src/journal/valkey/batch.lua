-- Applies one batch of a replica's operations atomically. docs/valkey-format.md describes the keys, which are all in
-- KEYS[1]'s hash slot. ARGV[1] describes the replica, and the rest are pairs of an operation's name and its JSON.
-- A batch may be sent twice, so applying an operation again does no harm. The script never decides what became of a payment.

local FORMAT = '1'
-- Times are in milliseconds. A replica sends four batches a second. After a silence of DISCONNECTED, the others no longer
-- count on having its keys. After LOST its writes in flight become doubts, and after GONE it is no longer a member.
local DISCONNECTED, LOST, GONE = 1000, 3000, 300000
-- The other replicas need this long to learn of a newcomer, or to say what they remember after a loss.
local WARM_UP = 600
-- A replica that started while Valkey was away is heard from within this time.
local REGROUP = 400
-- A write may be in flight for this long, so its keys are kept for this long on top of keep_keys.
local IN_FLIGHT = 600000
local CHANGES_PER_BATCH = 500
-- A repeat is told of at most this many other writes in flight with its key.
local MOST_FLIGHTS = 8
local DAY = 86400000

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

-- A batch from a failed connection may still arrive, after it was sent again and later batches followed.
local fence = call('HGET', P .. 'fences', me.id)
if fence and string.sub(fence, 1, #me.run) == me.run and tonumber(string.sub(fence, #me.run + 1)) > me.number then
  return redis.error_reply('STALE a later batch came first')
end
-- This is the first write, so a full or read-only Valkey refuses the whole batch.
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

-- Makes a gap until the member restores its keys, or until they would have expired anyway.
local function await_restore(member, lost_at)
  call('ZADD', P .. 'unrestored', math.min(member.left or lost_at, lost_at) + me.keep, member.id)
end

-- A restart, a promotion or an eviction changes one of these fields of INFO. A marker key could outlive all three.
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
-- Valkey has all that the replica sent before its last clean exit (stored as `goodbye`), unless data was lost since.
local complete_until = member and member.goodbye and not call('ZSCORE', P .. 'unrestored', me.id) and member.goodbye or 0
if not member or member.left or member.name ~= me.name then
  if not member and me.has_history then await_restore({ id = me.id }, now) end
  member = { id = me.id, name = me.name, joined = member and member.joined or now }
  put_member(member)
  if me.has_worked_alone then call('ZADD', P .. 'in-touch', 0, me.id) end
end
call('ZADD', P .. 'heard', now, me.id)
-- The time of sending counts, because a delayed batch says nothing of the writes that went ahead meanwhile.
if me.is_connected and me.epoch == meta.epoch then
  call('ZADD', P .. 'in-touch', math.min(now, me.sent_at), me.id)
end

local is_warm = now >= math.max(tonumber(meta.began), member.joined or 0) + WARM_UP

local function has_every_claim()
  return me.needs_proof and is_warm and call('ZCOUNT', P .. 'unrestored', now, '+inf') == 0
end

-- A disconnected replica goes on sending writes. If this one was disconnected just now, the others may have been too.
local function has_every_key()
  local since = now - math.min(DISCONNECTED, me.connected_for)
  return me.connected_for >= REGROUP and now >= tonumber(meta.regrouped or 0) and has_every_claim()
    and now >= tonumber(meta.lacks_keys or 0)
    and call('ZCOUNT', P .. 'in-touch', '-inf', '(' .. number(since)) == 0
end

-- Writes and doubts ----------------------------------------------------------------------------------------------------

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

-- Keeps the keys of a write that may have been sent, and updates its claim.
local function remember(write, state, status, lasts)
  for _, hash in ipairs(write.keys) do call('SET', key_name(hash), 1, 'PX', me.keep) end
  set_claim(write, state, status, lasts)
end

local function put_doubt_row(id, row)
  call('HSET', P .. 'doubts', id, row)
  call('ZADD', P .. 'changes', bump('changes'), id)
end

local function is_open(row)
  return row and string.sub(row, 1, 1) == '{'
end

-- Closes a doubt, or keeps a write from becoming one. `record` is the resolved doubt's JSON, if the replica has that.
-- The row stays, so that every replica learns of it and none brings the doubt back. The previous release reads only
-- `made` and `not_made` there, so the real outcome is in a key of its own. Returns the row if it says the opposite.
local function close_doubt(id, outcome, record)
  local row, verdict = call('HGET', P .. 'doubts', id), outcome == 'not_made' and outcome or 'made'
  if row and not is_open(row) and row ~= verdict then return row end
  call('SET', P .. 'resolved:' .. id, record or outcome, 'NX', 'PX', me.keep_doubts)
  if row == verdict then return end
  if row or record then
    local doubt = cjson.decode(row or record)
    remember(doubt.write, verdict == 'made' and 'answered', doubt.grounds.status, me.keep)
  end
  call('ZREM', P .. 'open', id)
  put_doubt_row(id, verdict)
  -- A merged doubt is backdated, so that a flood of repeats pushes out no other doubt's resolution.
  call('ZADD', P .. 'closed', outcome == 'merged' and now - me.keep_doubts + DAY or now, id)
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
  remember(write, 'in_doubt', doubt.grounds.status, me.keep + IN_FLIGHT)
  call('ZADD', P .. 'open', tonumber(string.sub(write.id, 1, 12), 16), write.id)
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

-- Adds to `flights` the other writes in flight with this key, and notes that the write `id` now has the key too.
-- Only a repeat pays for this: until there is one, the key's own value names its only write.
local function share_key(hash, id, value, flights)
  local name, replicas = P .. 'sharing:' .. hash, call('ZRANGE', P .. 'heard', 0, -1)
  local ids = (call('GET', name) or '') .. (#value == #id and value or '')
  local kept = id
  for other in string.gmatch(ids, string.rep('%x', #id)) do
    for _, replica in ipairs(replicas) do
      local row = other ~= id and #flights < MOST_FLIGHTS and call('HGET', P .. 'flights:' .. replica, other)
      if row then flights[#flights + 1], kept = row, kept .. other end
    end
  end
  call('SET', name, kept, 'PX', IN_FLIGHT)
end

-- Records a write as in flight. Returns `new`, and then a line for each other write in flight with one of its keys.
-- A key's value is the id of its only write while that is in flight, so that the key can go if that write isn't sent.
local function enter(write, row)
  local flights = {}
  for _, hash in ipairs(write.keys) do
    local old = call('SET', key_name(hash), write.id, 'NX', 'GET', 'PX', me.keep + IN_FLIGHT)
    if old and old ~= write.id then
      share_key(hash, write.id, old, flights)
      call('SET', key_name(hash), 1, 'KEEPTTL')
      call('PEXPIRE', key_name(hash), me.keep, 'GT')
    end
  end
  set_claim(write, 'in_flight', 0, me.keep + IN_FLIGHT)
  call('HSET', P .. 'flights:' .. me.id, write.id, row)
  return 'new\n' .. table.concat(flights, '\n')
end

-- Ends a write that leaves no doubt. If the fleet had taken it for lost, that doubt is closed.
local function leave_flight(write, outcome)
  local was_in_flight = call('HDEL', P .. 'flights:' .. me.id, write.id) == 1
  if not was_in_flight and is_open(call('HGET', P .. 'doubts', write.id)) then close_doubt(write.id, outcome) end
end

-- Removes the oldest doubts of a set with no verdict. An open one's key stays taken for keep_keys.
local function forget_oldest(set, most, older_than)
  local surplus = math.max(call('ZCARD', P .. set) - most, call('ZCOUNT', P .. set, '-inf', older_than))
  if surplus == 0 then return end
  for _, id in ipairs(call('ZRANGE', P .. set, 0, math.min(surplus, CHANGES_PER_BATCH) - 1)) do
    local row = call('HGET', P .. 'doubts', id)
    local doubt = is_open(row) and cjson.decode(row)
    if doubt then remember(doubt.write, 'in_doubt', doubt.grounds.status, me.keep) end
    call('ZREM', P .. set, id)
    call('ZREM', P .. 'changes', id)
    call('HDEL', P .. 'doubts', id)
    call('DEL', P .. 'resolved:' .. id)
  end
end

local function retire(id, clean_exit)
  local gone = get_member(id) or { id = id, name = '' }
  gone.left, gone.goodbye = now, clean_exit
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
  remember(write, not frees_key and 'answered', status, me.keep)
end

function operations.doubt(arguments)
  local row, merged = unpack(arguments)
  add_doubt(row, me.id)
  for _, id in ipairs(merged) do close_doubt(id, 'merged') end
end

function operations.resolve(arguments)
  local id, outcome, record = unpack(arguments)
  local opposite = close_doubt(id, outcome, present(record))
  -- A merged doubt has no verdict to contradict. Its attempts stay on the list, with the later one.
  if opposite and call('GET', P .. 'resolved:' .. id) ~= 'merged' then return opposite end
end

operations.resolve_by_repeat = operations.resolve

function operations.look_up(write)
  local is_own, holder = holds_claim(write)
  if holder and not is_own then return holder end
  for _, hash in ipairs(write.keys) do
    if call('EXISTS', key_name(hash)) == 1 then return 'sent_before' end
  end
  return has_every_key() and 'new' or 'unchecked'
end

function operations.override(override, row)
  local route = override.route .. '/' .. override.upstream
  local old = call('HGET', P .. 'orders', route)
  if not old or cjson.decode(old).id < override.id then
    call('HSET', P .. 'orders', route, row)
    bump('version')
  end
end

function operations.accept_gap()
  set_meta('accepted', meta.epoch)
  set_meta('lacks_keys', 0)
  -- The awaited replicas must still restore everything if they come back.
  for _, id in ipairs(call('ZRANGE', P .. 'unrestored', 0, -1)) do
    local absent = get_member(id)
    if absent and absent.goodbye then
      absent.goodbye = nil
      put_member(absent)
    end
  end
  call('DEL', P .. 'unrestored')
  for _, id in ipairs(call('ZRANGE', P .. 'heard', '-inf', now - DISCONNECTED, 'BYSCORE')) do retire(id) end
end

function operations.status(_, row)
  call('HSET', P .. 'status', me.id, row)
end

function operations.replicas()
  local rows = {}
  local function list(id, heard)
    local is_connected = now - (call('ZSCORE', P .. 'in-touch', id) or 0) <= DISCONNECTED
    local is_awaited = tonumber(call('ZSCORE', P .. 'unrestored', id) or 0) >= now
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

function operations.clean_exit(own_time)
  if me.epoch ~= meta.epoch then return end
  retire(me.id, own_time)
  -- If this batch was delayed, the replica may have started again meanwhile.
  if now - me.sent_at > DISCONNECTED / 2 then set_meta('regrouped', number(now + REGROUP)) end
end

function operations.heartbeat()
  -- After Valkey's own absence, every replica looks lost to the first that is back.
  if me.connected_for >= LOST then
    local silent = call('ZRANGE', P .. 'heard', '-inf', now - LOST, 'BYSCORE', 'WITHSCORES')
    for index = 1, #silent, 2 do
      if now - silent[index + 1] > GONE then retire(silent[index]) else doubt_flights(silent[index], {}) end
    end
  end
  if now >= tonumber(meta.tidied or 0) + DISCONNECTED then
    set_meta('tidied', number(now))
    for _, id in ipairs(call('ZRANGE', P .. 'left', '-inf', now - me.keep, 'BYSCORE')) do
      call('ZREM', P .. 'left', id)
      call('HDEL', P .. 'replicas', id)
      call('HDEL', P .. 'fences', id)
      bump('version')
    end
    call('ZREMRANGEBYSCORE', P .. 'unrestored', '-inf', now)
    forget_oldest('open', me.most_open, me.has_all_doubts and now - me.keep_doubts or 0)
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

operations.restore_override = operations.override
operations.restore_made = operations.resolve

operations.restore_flight = enter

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
    local holder = call('SET', name, claim[2], 'NX', 'GET', 'PX', batch.lasts)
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
  local ids = call('ZRANGE', P .. 'changes', cursor + 1, '+inf', 'BYSCORE', 'LIMIT', 0, CHANGES_PER_BATCH, 'WITHSCORES')
  for index = 1, #ids, 2 do
    changes[#changes + 1] = ids[index]
    changes[#changes + 1] = call('GET', P .. 'resolved:' .. ids[index]) or call('HGET', P .. 'doubts', ids[index]) or ''
  end
  cursor = #ids < 2 * CHANGES_PER_BATCH and latest or tonumber(ids[#ids])
end
local version, members, overrides = tonumber(meta.version), {}, {}
if not is_same_epoch or version ~= me.version then
  members, overrides = call('HVALS', P .. 'replicas'), call('HVALS', P .. 'orders')
end
return {
  meta.epoch, now, complete_until, version, cursor, cursor < latest and 1 or 0, is_warm and 1 or 0,
  results, changes, members, overrides,
}
