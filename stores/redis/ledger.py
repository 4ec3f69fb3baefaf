"""The send ledger: the state of each delivery ID, shared by all workers.

A record is evidence of an attempt. A missing record proves nothing by itself, because Redis may have lost it.

A record is a hash with these fields:

- `state`, `outcome`: `sending` or a `Kind`, and the encrypted `Outcome`
- `holder`: the ID of the attempt that last claimed the delivery or reported its outcome
- `reserved`, `boot`: the attempt that is admitted but has not started, and Redis's boot ID at that time
- `voided`: the attempt that is proved not to have started, and must not start
- `call`, `finding`: the nonce of the latest claim, and its `ClaimStatus`
- `item`, `bulk`, `channel`, `at`: for a batch item, its reference, its bulk attempt, and that one's channel and time
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Any

from ...core.attempts import AdmitInput, LedgerQuery, SendInput
from ...core.delivery import Kind, Outcome
from ...core.observability.metrics import LEDGER_SECONDS
from ...core.security.encryption import UnreadableRecord
from ...core.serialization import convert_to_type, encode_json
from .connection import LUA_BOOT_ID, LuaScript, RedisArg, RedisConnection, ScriptBatcher, build_redis_key

RETENTION_SECONDS = 72 * 3600
_KEY_TEMPLATE = build_redis_key("%s", "ledger")
_EPOCH_KEY = build_redis_key("ledger", "epoch")

# The epoch changes whenever Redis may have lost a write: at a restart, a failover, a flush or an eviction.
# `is_complete_since` takes a time on Temporal's clock. It is also false while that time is in the future on Redis's
# clock, so that clock skew cannot make a loss appear older than a claim.
_LUA_EPOCH = f"""{LUA_BOOT_ID}
local function get_time() local time = redis.call('TIME') return time[1] + time[2] / 1e6 end
local function get_epoch(key)
  local id = get_boot_id()
  if id ~= '' then id = id .. read_info('stats', 'evicted_keys') end
  local stored_id, stored_start = string.match(redis.call('GET', key) or '', '^(%x*) (.+)$')
  if stored_id == id then return id, stored_start end
  local started_at = string.format('%.6f', get_time())
  redis.call('SET', key, id .. ' ' .. started_at)
  return id, started_at
end
local function is_complete_since(key, since)
  local id, started_at = get_epoch(key)
  return id ~= '' and tonumber(started_at) < since - 2 and since - 1 < get_time()
end
"""
_GET_EPOCH = LuaScript(_LUA_EPOCH + "return {get_epoch(KEYS[1])}")
_IS_COMPLETE_SINCE = LuaScript(_LUA_EPOCH + "return is_complete_since(KEYS[1], ARGV[1])")

# ARGV: the attempt ID and the TTL.
_RESERVE = LuaScript(
    f"""{LUA_BOOT_ID}
redis.call('HSET', KEYS[1], 'reserved', ARGV[1], 'boot', get_boot_id())
redis.call('EXPIRE', KEYS[1], ARGV[2])
"""
)

# ARGV: the attempt ID, two flags, the TTL, a nonce and, if KEYS[2] is the epoch key, a time before the attempt.
# Returns the `ClaimStatus`, the outcome and the item reference.
_CLAIM = LuaScript(
    _LUA_EPOCH
    + """
local attempt_id, is_reserved, may_repeat = ARGV[1], ARGV[2] == '1', ARGV[3] == '1'
local state, holder_id, outcome, reserved_id, item_ref, bulk_id, voided_id, nonce, status = unpack(redis.call('HMGET',
  KEYS[1], 'state', 'holder', 'outcome', 'reserved', 'item', 'bulk', 'voided', 'call', 'finding'))
-- The client retries a call whose reply was lost. The retry must not mistake its own claim for another's.
if nonce == ARGV[5] then return {status, false, status ~= 'claimed' and item_ref} end
if state == 'sent' or (holder_id == attempt_id and state ~= 'sending') then return {'known', outcome, item_ref} end
if voided_id == attempt_id or (is_reserved and reserved_id ~= attempt_id) then return {'void'} end
if KEYS[2] and not is_complete_since(KEYS[2], ARGV[6]) then return {'void'} end
local is_unknown = state == 'sending' or state == 'unknown'
if is_unknown and not may_repeat then return {'doubt', false, item_ref} end
redis.call('HSET', KEYS[1], 'holder', attempt_id)
-- An item's own workflow adopts the failed bulk attempt as its first.
if not is_unknown and holder_id and holder_id == bulk_id then return {'known', outcome, item_ref} end
status = is_unknown and 'repeat' or 'claimed'
redis.call('HSET', KEYS[1], 'state', 'sending', 'call', ARGV[5], 'finding', status)
redis.call('EXPIRE', KEYS[1], ARGV[4])
return {status, false, is_unknown and item_ref}
"""
)

_GET_RECORD = LuaScript(
    """
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
return redis.call('HMGET', KEYS[1], 'state', 'item', 'channel', 'at', 'outcome')
"""
)

# An attempt that was presumed lost may still report, but only a success overrides a later attempt.
# ARGV: the attempt ID, the state, the outcome and the TTL.
_RECORD_OUTCOME = LuaScript(
    """
local state, holder_id = unpack(redis.call('HMGET', KEYS[1], 'state', 'holder'))
if state ~= 'sent' and (not holder_id or holder_id == ARGV[1] or ARGV[2] == 'sent') then
  redis.call('HSET', KEYS[1], 'holder', ARGV[1], 'state', ARGV[2], 'outcome', ARGV[3])
  redis.call('EXPIRE', KEYS[1], ARGV[4])
end
"""
)

# One script, so that an item's success and the next item's claim share a round trip.
# ARGV: to claim, the attempt ID, the item reference, the channel and the time; to record, only the outcome.
# A claim succeeds only for an item that no attempt has claimed or reserved.
_CLAIM_OR_RECORD_ITEM = LuaScript(
    f"""
if ARGV[4] == '' then
  -- If `state` is a new field too, Redis has lost the claim, and its TTL with it.
  if redis.call('HSET', KEYS[1], 'state', 'sent', 'outcome', ARGV[1]) > 1 then
    redis.call('EXPIRE', KEYS[1], '{RETENTION_SECONDS}')
  end
  return
end
if redis.call('EXISTS', KEYS[1]) == 1 then
  -- The claim is the caller's own if the client has retried a call whose reply was lost.
  local state, holder_id, item_ref = unpack(redis.call('HMGET', KEYS[1], 'state', 'holder', 'item'))
  return (state == 'sending' and holder_id == ARGV[1] and item_ref == ARGV[2]) and 1 or 0
end
redis.call('HSET', KEYS[1], 'state', 'sending', 'holder', ARGV[1], 'bulk', ARGV[1], 'item', ARGV[2],
  'channel', ARGV[3], 'at', ARGV[4])
redis.call('EXPIRE', KEYS[1], '{RETENTION_SECONDS}')
return 1
"""
)

_RESTORE_ITEM = LuaScript(
    f"""
if redis.call('EXISTS', KEYS[1]) == 1 then return 0 end
redis.call('HSET', KEYS[1], 'item', ARGV[1], 'state', ARGV[2], 'outcome', ARGV[3], 'channel', ARGV[4], 'at', ARGV[5])
return redis.call('EXPIRE', KEYS[1], {RETENTION_SECONDS})
"""
)

# Voiding the reservation ensures that an attempt which has not started never will.
# ARGV: the attempt ID, whether it was admitted, the TTL and, if KEYS[2] is the epoch key, a time before the attempt.
_LOOK_UP = LuaScript(
    _LUA_EPOCH
    + """
local attempt_id = ARGV[1]
local state, holder_id, outcome, reserved_id, boot_id, voided_id =
  unpack(redis.call('HMGET', KEYS[1], 'state', 'holder', 'outcome', 'reserved', 'boot', 'voided'))
if state == 'sent' or (holder_id == attempt_id and state ~= 'sending') then return {'known', outcome} end
if state == 'sending' and (holder_id == attempt_id or ARGV[2] == '0') then return {'doubt'} end
local is_still_reserved = reserved_id == attempt_id and boot_id ~= '' and boot_id == get_boot_id()
if voided_id == attempt_id or is_still_reserved or (KEYS[2] and is_complete_since(KEYS[2], ARGV[4])) then
  redis.call('HSET', KEYS[1], 'reserved', '', 'voided', attempt_id)
  redis.call('EXPIRE', KEYS[1], ARGV[3])
  return {'void'}
end
return {'absent'}
"""
)


class ClaimStatus(StrEnum):
    """What the ledger says about an attempt. The values are those that the scripts return."""

    CLAIMED = "claimed"  # send
    REPEAT = "repeat"  # send, although an earlier attempt may have arrived
    UNKNOWN = "doubt"  # do not send: an earlier attempt may have arrived
    KNOWN = "known"  # do not send: `outcome` says what happened
    VOID = "void"  # this attempt has not sent, and must not
    ABSENT = "absent"  # there is no record


@dataclass
class ClaimResult:
    """The result of claiming or looking up an attempt."""

    status: ClaimStatus
    outcome: Outcome | None = None
    item_ref: str = ""  # "INDEX BATCH_KEY", if the earlier attempt was at a batch's item


@dataclass(slots=True)
class LedgerRecord:
    """A delivery's record, as a batch reads it."""

    state: str = ""  # a `Kind`, "sending" or "reserved"; empty if there is no record
    item_ref: str = ""  # this and the next two are set if it was attempted in bulk
    channel: str | None = None
    attempted_at: float = 0.0
    outcome: Outcome | None = None


class Ledger:
    """Every method that waits for a result raises `RedisUnavailable`."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._item_batcher = ScriptBatcher(redis, _CLAIM_OR_RECORD_ITEM)
        # A receiver often returns the same response to every message, and encryption is slow.
        self._encrypt_cached = lru_cache(maxsize=16)(redis.cipher.encrypt)
        # In a cluster, one node's epoch says nothing about the other nodes.
        self.can_prove_absence = not redis.is_cluster

    async def get_epoch(self) -> str:
        """Return the current epoch. As long as it stays the same, the ledger has lost no record."""
        boot_id, started_at = await self._redis.run_script(_GET_EPOCH, [_EPOCH_KEY])
        self.can_prove_absence = bool(boot_id) and not self._redis.is_cluster
        return str((boot_id + started_at).decode())

    async def get_records(self, delivery_ids: Sequence[str], with_outcomes: bool = False) -> list[LedgerRecord]:
        """Return a record for each of `delivery_ids`. Outcomes are decrypted only `with_outcomes`."""
        keys, records = [_KEY_TEMPLATE % delivery_id for delivery_id in delivery_ids], []
        if len(keys) > 1 and not self._redis.is_cluster and not await self._redis.run_command("EXISTS", *keys):
            return [LedgerRecord()] * len(keys)
        for values in await self._redis.run_script_per_key(_GET_RECORD, [(key, ()) for key in keys]):
            records.append(record := LedgerRecord())
            if values:
                state, record.item_ref, record.channel, at = (value.decode() if value else "" for value in values[:4])
                record.state, record.attempted_at = state or "reserved", float(at or 0)
                record.outcome = self._decrypt_outcome(values[4]) if with_outcomes and values[4] else None
        return records

    async def reserve_attempt(self, attempt: AdmitInput) -> None:
        """Record `attempt` before it starts, so that if its worker dies, a lookup can prove that it never did."""
        await self._run_attempt_script(_RESERVE, attempt, RETENTION_SECONDS)

    async def claim_item(self, attempt: SendInput, item_ref: str) -> ClaimResult:
        """Claim the first attempt at the batch item `item_ref`. It is `UNKNOWN` if the item has any record."""
        key, now = _KEY_TEMPLATE % attempt.delivery_id, int(time.time())
        is_new = await self._item_batcher.submit_call(key, attempt.attempt_id, item_ref, attempt.channel, now)
        return ClaimResult(ClaimStatus.CLAIMED if is_new else ClaimStatus.UNKNOWN)

    async def claim_attempt(self, attempt: SendInput) -> ClaimResult:
        """Mark the delivery as being sent by `attempt`, unless the result's status forbids sending."""
        args = int(attempt.reserved), int(attempt.may_repeat), RETENTION_SECONDS, os.urandom(8)
        since = None if attempt.may_repeat else attempt.local_since
        return self._parse_claim(*await self._run_attempt_script(_CLAIM, attempt, *args, complete_since=since))

    async def record_outcome(self, attempt: SendInput, outcome: Outcome, is_repeat: bool) -> None:
        """Store the `outcome` of `attempt`. If it `is_repeat` of an unknown one and failed, the state stays unknown."""
        state = Kind.UNKNOWN if is_repeat and outcome.kind not in (Kind.SENT, Kind.PART) else outcome.kind
        encrypted_outcome = self._encrypt_cached(encode_json(outcome))
        await self._run_attempt_script(_RECORD_OUTCOME, attempt, state.value, encrypted_outcome, RETENTION_SECONDS)

    def record_item_sent(self, attempt: SendInput, outcome: Outcome) -> None:
        """Queue the write of a batch item's successful `outcome`. `flush` waits for it."""
        key = _KEY_TEMPLATE % attempt.delivery_id
        self._item_batcher.enqueue_call(key, self._encrypt_cached(encode_json(outcome)), "", "", "")

    async def flush(self) -> None:
        """Wait until the writes that `record_item_sent` has queued have succeeded or failed."""
        await self._item_batcher.flush()

    async def restore_items(self, item_refs: dict[str, str], channel: str | None, is_sent: bool, at: float) -> int:
        """Record `item_refs`, by delivery ID, as sent or unknown where they have no record. Return how many."""
        outcome = Outcome(Kind.SENT if is_sent else Kind.UNKNOWN, "from_batch")
        args = outcome.kind.value, self._encrypt_cached(encode_json(outcome)), channel or "", at
        calls = [(_KEY_TEMPLATE % delivery_id, (item_ref, *args)) for delivery_id, item_ref in item_refs.items()]
        return sum(await self._redis.run_script_per_key(_RESTORE_ITEM, calls))

    async def look_up_attempt(self, query: LedgerQuery) -> ClaimResult:
        """Return what became of an attempt that returned no result. If it provably never started, void it."""
        args = int(query.admitted), RETENTION_SECONDS
        since = None if query.admitted or self._redis.is_cluster else query.local_since
        return self._parse_claim(*await self._run_attempt_script(_LOOK_UP, query, *args, complete_since=since))

    async def is_complete_since(self, since: float) -> bool:
        """Return whether the ledger has provably lost no write since the time `since`, on Temporal's clock."""
        return self.can_prove_absence and bool(await self._redis.run_script(_IS_COMPLETE_SINCE, [_EPOCH_KEY], since))

    async def _run_attempt_script(
        self,
        script: LuaScript,
        attempt: AdmitInput | SendInput | LedgerQuery,
        *args: RedisArg,
        complete_since: float | None = None,
    ) -> Any:
        key, started_at = _KEY_TEMPLATE % attempt.delivery_id, time.monotonic()
        try:
            if complete_since is None:
                return await self._redis.run_script(script, [key], attempt.attempt_id, *args)
            return await self._redis.run_script(script, [key, _EPOCH_KEY], attempt.attempt_id, *args, complete_since)
        finally:
            LEDGER_SECONDS.record(time.monotonic() - started_at)

    def _parse_claim(self, raw_status: bytes, raw_outcome: bytes = b"", item_ref: bytes | None = None) -> ClaimResult:
        """A known outcome that cannot be decrypted counts as unknown."""
        result = ClaimResult(ClaimStatus(raw_status.decode()), item_ref=item_ref.decode() if item_ref else "")
        if result.status is ClaimStatus.KNOWN:
            result.outcome = self._decrypt_outcome(raw_outcome)
            result.status = ClaimStatus.KNOWN if result.outcome else ClaimStatus.UNKNOWN
        return result

    def _decrypt_outcome(self, encrypted_outcome: bytes) -> Outcome | None:
        try:
            return convert_to_type(self._redis.decrypt_json(encrypted_outcome), Outcome)
        except UnreadableRecord:
            return None
