"""The limiter's Lua scripts. Times are in milliseconds on Redis's clock, which all workers share.

A scope has four keys, in the order of `LimitScope.keys`:

- `state`: a hash of each token bucket's next due time (by index), the end of a pause (`paused`), and the number of
  permits granted from the wait queue or ahead of it (`calls`)
- `active`: the permits that are held, scored by expiry
- `awaiting_token`: those of them that have not taken their token yet, scored by expiry
- `queue`: the wait queue, scored by rank

Its limits are JSON: {"buckets": [[interval, burst], ...], "cap": concurrency or 0, "lease": a permit's duration}.
"""

from .connection import LUA_BOOT_ID, LuaScript

LUA_PRELUDE = """
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local LOOKAHEAD_MS, GRANT_LEASE_MS, TTL_MS = 1000, 10000, 86400000
local FAIRNESS_INTERVAL = 5

local function load_scope(first_key, limits_json)
  local scope = cjson.decode(limits_json)
  scope.state, scope.active, scope.awaiting_token, scope.queue = unpack(KEYS, first_key, first_key + 3)
  return scope
end

local function get_remaining_pause(scope)
  return math.max(tonumber(redis.call('HGET', scope.state, 'paused') or 0) - now, 0)
end

-- When a token is available for a sender that has `ahead_count` others before it.
local function get_token_time(scope, ahead_count)
  local at = now + get_remaining_pause(scope)
  for i, bucket in ipairs(scope.buckets) do
    local due_at = math.max(tonumber(redis.call('HGET', scope.state, i) or 0), now)
    at = math.max(at, due_at + (ahead_count - bucket[2] + 1) * bucket[1])
  end
  return at
end

local function has_capacity(scope)
  if get_remaining_pause(scope) > 0 then return false end
  redis.call('ZREMRANGEBYSCORE', scope.active, 0, now)
  if scope.cap > 0 and redis.call('ZCARD', scope.active) >= scope.cap then return false end
  if #scope.buckets == 0 then return true end
  redis.call('ZREMRANGEBYSCORE', scope.awaiting_token, 0, now)
  return get_token_time(scope, redis.call('ZCARD', scope.awaiting_token)) <= now + LOOKAHEAD_MS
end

local function grant_permit(scope, permit_id, lease_ms)
  redis.call('ZREM', scope.queue, permit_id)
  redis.call('ZADD', scope.active, now + lease_ms, permit_id)
  redis.call('PEXPIRE', scope.active, TTL_MS)
  if #scope.buckets > 0 then
    redis.call('ZADD', scope.awaiting_token, now + GRANT_LEASE_MS, permit_id)
    redis.call('PEXPIRE', scope.awaiting_token, TTL_MS)
  end
end
"""

# Returns -1 if the permit is held, and otherwise how many are ahead of it in the wait queue.
ACQUIRE_PERMIT = LuaScript(
    LUA_PRELUDE
    + """
local scope, permit_id, rank = load_scope(1, ARGV[1]), ARGV[2], tonumber(ARGV[3])
local head = redis.call('ZRANGE', scope.queue, 0, 0, 'WITHSCORES')
local is_granted = tonumber(redis.call('ZSCORE', scope.active, permit_id) or 0) > now
  and get_remaining_pause(scope) == 0
local is_first = not head[1] or head[1] == permit_id
-- New arrivals that outrank the whole queue leave it every fifth permit, or a stream of them would starve it.
local skips_queue = not is_granted and not is_first and tonumber(head[2]) > rank
  and ((redis.call('HGET', scope.state, 'calls') or 0) + 1) % FAIRNESS_INTERVAL ~= 0
if is_granted or ((is_first or skips_queue) and has_capacity(scope)) then
  if skips_queue then redis.call('HINCRBY', scope.state, 'calls', 1) end
  grant_permit(scope, permit_id, scope.lease)
  return -1
end
redis.call('ZREM', scope.active, permit_id)
redis.call('ZREM', scope.awaiting_token, permit_id)
redis.call('ZADD', scope.queue, rank, permit_id)
return redis.call('ZRANK', scope.queue, permit_id)
"""
)

# Grants permits from the wait queue while there is capacity. Every fifth skips the P0s, whose ranks are negative.
# KEYS[5] holds each grant until it is confirmed, and an unconfirmed one is returned again after ARGV[2].
# Returns whether anything is still queued or unconfirmed, and the permit IDs.
GRANT_NEXT_PERMITS = LuaScript(
    LUA_PRELUDE
    + """
local scope, unconfirmed = load_scope(1, ARGV[1]), KEYS[5]
local permit_ids = redis.call('ZRANGEBYSCORE', unconfirmed, 0, now, 'LIMIT', 0, 50)
while #permit_ids < 50 and redis.call('ZCARD', scope.queue) > 0 and has_capacity(scope) do
  local first_below_p0 = {}
  if redis.call('HINCRBY', scope.state, 'calls', 1) % FAIRNESS_INTERVAL == 0 then
    first_below_p0 = redis.call('ZRANGEBYSCORE', scope.queue, 0, '+inf', 'LIMIT', 0, 1)
  end
  local permit_id = first_below_p0[1] or redis.call('ZRANGE', scope.queue, 0, 0)[1]
  grant_permit(scope, permit_id, GRANT_LEASE_MS)
  table.insert(permit_ids, permit_id)
end
for _, permit_id in ipairs(permit_ids) do redis.call('ZADD', unconfirmed, now + ARGV[2], permit_id) end
redis.call('PEXPIRE', scope.state, TTL_MS)
return {redis.call('EXISTS', scope.queue, unconfirmed), permit_ids}
"""
)

# Reserves a token in the channel's scope and in the recipient's, if there is one. ARGV[3] onwards are their limits.
# Returns whether it has reserved one, and the time until a token is due.
RESERVE_TOKEN = LuaScript(
    LUA_PRELUDE
    + """
local permit_id, max_wait_ms, scopes = ARGV[1], tonumber(ARGV[2]), {}
for i = 3, #ARGV do table.insert(scopes, load_scope(4 * (i - 3) + 1, ARGV[i])) end
local at = get_token_time(scopes[1], 0)
-- Reserving a later token of the channel, because of one recipient's limit, would delay all other recipients.
local recipient_at = scopes[2] and get_token_time(scopes[2], 0) or at
if recipient_at > at or at - now > max_wait_ms then return {0, math.ceil(math.max(at, recipient_at) - now)} end
for _, scope in ipairs(scopes) do
  redis.call('ZREM', scope.awaiting_token, permit_id)
  for i, bucket in ipairs(scope.buckets) do
    local due_at = math.max(tonumber(redis.call('HGET', scope.state, i) or 0), at) + bucket[1]
    redis.call('HSET', scope.state, i, string.format('%.3f', due_at))
    redis.call('PEXPIRE', scope.state, TTL_MS + math.ceil(due_at - now))
  end
end
return {1, math.floor(at - now)}
"""
)

# Removes the permit ARGV[1] from every scope in KEYS. Returns the total length of their wait queues.
RELEASE_PERMIT = LuaScript(
    """
local waiting_count = 0
for first_key = 1, #KEYS, 4 do
  for i = first_key + 1, first_key + 3 do redis.call('ZREM', KEYS[i], ARGV[1]) end
  waiting_count = waiting_count + redis.call('ZCARD', KEYS[first_key + 3])
end
return waiting_count
"""
)

# Pauses a scope for at least ARGV[1].
PAUSE_SCOPE = LuaScript(
    f"""{LUA_PRELUDE}
local paused_until = math.max(tonumber(redis.call('HGET', KEYS[1], 'paused') or 0), now + ARGV[1])
redis.call('HSET', KEYS[1], 'paused', string.format('%.0f', paused_until))
redis.call('PEXPIRE', KEYS[1], TTL_MS + math.ceil(paused_until - now))
"""
)

GET_REMAINING_PAUSE = LuaScript(LUA_PRELUDE + "return math.ceil(get_remaining_pause({state = KEYS[1]}))")

# Returns 1 if there is no claim for this boot of Redis. The caller, ARGV[1], then owns a claim for ARGV[2].
CLAIM_REBUILD = LuaScript(
    f"""{LUA_BOOT_ID}
local boot_id = get_boot_id()
if redis.call('HGET', KEYS[1], 'boot') == boot_id then return 0 end
redis.call('HSET', KEYS[1], 'boot', boot_id, 'by', ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 1
"""
)

# If ARGV[1] owns the claim, extends it by ARGV[2], or with 0, permanently.
EXTEND_REBUILD_CLAIM = LuaScript(
    """
if redis.call('HGET', KEYS[1], 'by') ~= ARGV[1] then return end
if ARGV[2] == '0' then redis.call('PERSIST', KEYS[1]) else redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
"""
)
