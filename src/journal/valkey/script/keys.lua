-- The keys and claims that writes leave, and how long each is kept.

-- A write may be in flight for this long, so its keys are kept for this long on top of their keep time.
local IN_FLIGHT = 600000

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

-- These are a key's values while no single write in flight has it, as in `KeyEnding`. The previous release writes 1.
local UNANSWERED, ANSWERED, GOT_2XX = '0', '1', '2'

-- Returns the ending that a key's value stands for. A write in flight has none yet.
local function ending_in(value)
  if #value == #me.id then return UNANSWERED end
  return #value == 1 and value or ANSWERED
end

local function is_2xx(status)
  return present(status) and status >= 200 and status < 300
end

-- Keeps the keys of a write that may have been sent, and updates its claim. The claim has its usual time unless
-- `claim_lasts` is given.
local function remember(write, state, status, claim_lasts)
  local key_keep, claim_keep = keep_times(write)
  local ending = state ~= 'answered' and UNANSWERED or is_2xx(status) and GOT_2XX or ANSWERED
  for _, hash in ipairs(write.keys) do
    local name = key_name(hash)
    local old = call('SET', name, ending, 'KEEPTTL', 'GET')
    if old and old ~= write.id then
      if ending_in(old) > ending then call('SET', name, ending_in(old), 'KEEPTTL') end
      -- Another route may keep the same key for longer.
      call('PEXPIRE', name, with_margin(key_keep), 'GT')
    else
      call('PEXPIRE', name, with_margin(key_keep))
    end
  end
  set_claim(write, state, status, claim_lasts or with_margin(claim_keep))
end
