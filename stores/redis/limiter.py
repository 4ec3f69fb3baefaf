"""Each channel's rate and concurrency limits, shared by all workers, with a wait queue.

`acquire_permit` admits a sender shortly before a token is due, and `wait_for_token` then times the send itself. A
request in the wait queue occupies no worker: the `PermitDispatcher` signals it when it has a permit.
"""

import asyncio
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...core.attempts import ATTEMPT_OVERHEAD_SECONDS, AdmitInput, DeliveryRef
from ...core.channel_settings import ChannelSettings
from ...core.fields import Rate
from ...core.ids import compute_hash
from ...core.request import PRIORITIES
from ...core.validation import MINUTE_SECONDS
from . import limiter_scripts as lua
from .connection import RedisConnection, RedisUnavailable, build_redis_key
from .offline_pacing import Pace, PositionFinder, TimeSlots, WorkerPosition

QUOTA_FRACTION = 0.8  # the steady rate, as a fraction of the provider's quota
MAX_TOKEN_WAIT_SECONDS = 3.0  # inside an activity
MAX_TOKEN_LATENESS_SECONDS = 0.1
TAKEOVER_TIMEOUT_MS = 6000  # after this, another worker takes over an unconfirmed grant, or a rebuild
# In the wait queue, each lower priority ranks as if it had arrived this much later, and so does a retry.
PRIORITY_PENALTY_SECONDS, RETRY_PENALTY_SECONDS = 10 * MINUTE_SECONDS, 2 * MINUTE_SECONDS
_P0_RANK_OFFSET = -(10.0**10)  # makes the rank negative
_WAIT_QUEUES_KEY = build_redis_key("lines", "open")  # the scopes that have a wait queue
REBUILD_CLAIM_KEY = build_redis_key("lines", "rebuilt")


@dataclass(frozen=True)
class LimitScope:
    """What a set of limits applies to: a whole `channel`, or one recipient on it."""

    channel: str
    recipient_hash: str = ""

    @property
    def keys(self) -> list[str]:
        """The keys of its state, its active permits, those that await a token, and its wait queue."""
        return [self._build_key(suffix) for suffix in ("state", "inside", "granted", "line")]

    @property
    def unconfirmed_key(self) -> str:
        """The key of the grants whose signal may not have reached their request."""
        return self._build_key("unconfirmed")

    @property
    def name(self) -> str:
        """Its member in the set of scopes that have a wait queue."""
        return f"{self.channel} {self.recipient_hash}"

    def encode_limits(self, settings: ChannelSettings | None) -> str:
        """Return its limits for the scripts. A removed channel has no `settings`, and admits all so that they fail."""
        if not settings:
            return json.dumps({"buckets": [], "cap": 0, "lease": 0})
        rates, cap = (settings.recipient_rate, 0) if self.recipient_hash else (settings.rate, settings.concurrency)
        lease_ms = (settings.timeout + ATTEMPT_OVERHEAD_SECONDS) * 1000
        return json.dumps({"buckets": [*map(_compute_bucket, rates)], "cap": cap, "lease": lease_ms})

    def _build_key(self, suffix: str) -> str:
        return build_redis_key(f"channel:{self.channel}", "gate", self.recipient_hash, suffix)


def _compute_bucket(rate: Rate) -> tuple[float, int]:
    """Return the token interval in ms and the burst, which together stay under `rate`. A short period allows less."""
    burst = max(int(rate.count * (0.15 if rate.period_seconds >= 10 else 0.04)), 1)
    return 1000 * rate.period_seconds / (rate.count * QUOTA_FRACTION), burst


def _compute_pace(rates: Sequence[Rate]) -> Pace:
    if not rates:
        return Pace()
    interval_seconds = max(_compute_bucket(rate)[0] for rate in rates) / 1000
    return Pace(interval_seconds, min(rate.count * interval_seconds - rate.period_seconds for rate in rates))


def build_permit_id(ref: DeliveryRef) -> str:
    """Return the ID of the permit for `ref`. It contains the request's key, so that a grant can be signaled."""
    return f"{ref.delivery_id} {ref.envelope.envelope_id}"


def list_limit_scopes(ref: DeliveryRef, settings: ChannelSettings) -> list[LimitScope]:
    """Return the scope of the channel of `ref`, followed by its recipient's if `settings` limit that."""
    if not settings.recipient_rate:
        return [LimitScope(ref.channel)]
    return [LimitScope(ref.channel), LimitScope(ref.channel, compute_hash(ref.to or settings.to, 16))]


def compute_rank(ref: DeliveryRef, waiting_since: float, is_retry: bool = False) -> float:
    """Return the score of `ref` in a wait queue, where the lowest is served first."""
    priority = PRIORITIES.index(ref.envelope.priority)
    rank = waiting_since + priority * PRIORITY_PENALTY_SECONDS + is_retry * RETRY_PENALTY_SECONDS
    return rank if priority else rank + _P0_RANK_OFFSET


class ChannelLimiter:
    """While Redis is unavailable, it admits every sender, and paces them by this worker's position among all.

    Without `find_position`, it then assumes that it is the only worker.
    """

    def __init__(self, redis: RedisConnection, find_position: PositionFinder | None = None) -> None:
        self._redis = redis
        self._find_position = find_position
        self._offline_slots: defaultdict[str, TimeSlots] = defaultdict(TimeSlots)  # by channel
        self._paused_until: dict[str, float] = {}  # by channel, for the pauses that Redis could not store
        self._owner_id = uuid.uuid4().hex
        self._failed_claim_count = 0
        self.queue_changed = asyncio.Event()  # set when a wait queue may be able to advance

    async def acquire_permit(self, attempt: AdmitInput, settings: ChannelSettings) -> int | None:
        """Return None if `attempt` may proceed. Otherwise it joins a wait queue: return how many are ahead of it."""
        args = build_permit_id(attempt), compute_rank(attempt, attempt.waiting_since, attempt.is_retry)
        with suppress(RedisUnavailable):
            for scope in reversed(list_limit_scopes(attempt, settings)):
                limits = scope.encode_limits(settings)
                if (ahead_count := await self._redis.run_script(lua.ACQUIRE_PERMIT, scope.keys, limits, *args)) >= 0:
                    await self._redis.run_command("SADD", _WAIT_QUEUES_KEY, scope.name)
                    self.queue_changed.set()
                    return int(ahead_count)
        return None

    async def wait_for_token(self, ref: DeliveryRef, settings: ChannelSettings) -> float:
        """Wait for a token for `ref` and return 0, or if none is due soon, return the seconds until one is."""
        if (pause_seconds := self._paused_until.get(ref.channel, 0) - time.monotonic()) > 0:
            return pause_seconds
        if not (settings.rate or settings.recipient_rate):
            return 0
        scopes = list_limit_scopes(ref, settings)
        keys = [key for scope in scopes for key in scope.keys]
        limits = [scope.encode_limits(settings) for scope in scopes]
        deadline = time.monotonic() + MAX_TOKEN_WAIT_SECONDS
        while (requested_at := time.monotonic()) < deadline:
            args = build_permit_id(ref), (deadline - requested_at) * 1000
            try:
                is_reserved, wait_ms = await self._redis.run_script(lua.RESERVE_TOKEN, keys, *args, *limits)
            except RedisUnavailable:
                return await self._wait_for_offline_slot(scopes[-1], settings)
            if not is_reserved and requested_at + wait_ms / 1000 > deadline:
                return float(wait_ms / 1000)
            await asyncio.sleep(wait_ms / 1000)
            # A stalled worker would send its overdue tokens in a burst, so it reserves a new one.
            if is_reserved and time.monotonic() - requested_at - wait_ms / 1000 < MAX_TOKEN_LATENESS_SECONDS:
                # A pause that began during the wait also applies to a token that was reserved before it.
                pause_ms = wait_ms and await self._redis.try_script(lua.GET_REMAINING_PAUSE, keys[:1])
                return (pause_ms or 0) / 1000
        return MAX_TOKEN_LATENESS_SECONDS

    async def _wait_for_offline_slot(self, scope: LimitScope, settings: ChannelSettings) -> float:
        position, now = await self._find_position() if self._find_position else WorkerPosition(), time.time()
        slots = self._offline_slots[scope.channel]
        paces = _compute_pace(settings.rate), _compute_pace(settings.recipient_rate)
        wait_seconds = slots.reserve_slot(position, *paces, scope.recipient_hash, now, MAX_TOKEN_WAIT_SECONDS)
        if wait_seconds > MAX_TOKEN_WAIT_SECONDS:
            return wait_seconds
        await asyncio.sleep(wait_seconds)
        return 0 if time.time() - now - wait_seconds < MAX_TOKEN_LATENESS_SECONDS else MAX_TOKEN_LATENESS_SECONDS

    async def release_delivery(self, ref: DeliveryRef, settings: ChannelSettings) -> None:
        """Release the permits of the delivery `ref`, or remove it from the wait queues, in all its scopes."""
        await self.release_permit(list_limit_scopes(ref, settings), build_permit_id(ref))

    async def release_permit(self, scopes: Sequence[LimitScope], permit_id: str) -> None:
        """Release the permit `permit_id`, or remove it from the wait queue, in each of `scopes`."""
        if await self._redis.try_script(lua.RELEASE_PERMIT, [key for scope in scopes for key in scope.keys], permit_id):
            self.queue_changed.set()

    async def pause_channel(self, channel: str, seconds: float) -> None:
        """Stop sends on `channel` for at least `seconds`: on all workers, or without Redis, on this one."""
        try:
            await self._redis.run_script(lua.PAUSE_SCOPE, LimitScope(channel).keys[:1], seconds * 1000)
        except RedisUnavailable:
            self._paused_until[channel] = max(self._paused_until.get(channel, 0), time.monotonic() + seconds)

    async def list_wait_queues(self) -> list[LimitScope]:
        """Return the scopes that have queued requests or unconfirmed grants. Raises `RedisUnavailable`."""
        names = await self._redis.run_command("SMEMBERS", _WAIT_QUEUES_KEY)
        return [LimitScope(*name.decode().split(" ")) for name in names]

    async def grant_next_permits(self, scope: LimitScope, settings: ChannelSettings | None) -> list[str]:
        """Return the IDs of the permits to signal in `scope`. Each is returned again until `confirm_grant`."""
        keys, args = [*scope.keys, scope.unconfirmed_key], (scope.encode_limits(settings), TAKEOVER_TIMEOUT_MS)
        has_waiters, permit_ids = await self._redis.run_script(lua.GRANT_NEXT_PERMITS, keys, *args)
        if not has_waiters:
            await self._redis.run_command("SREM", _WAIT_QUEUES_KEY, scope.name)
            if await self._redis.run_command("EXISTS", *keys[3:]):  # a request has joined the queue in the meantime
                await self._redis.run_command("SADD", _WAIT_QUEUES_KEY, scope.name)
        return [permit_id.decode() for permit_id in permit_ids]

    async def confirm_grant(self, scope: LimitScope, permit_id: str) -> None:
        """Record that the grant of `permit_id` in `scope` has been signaled. Raises `RedisUnavailable`."""
        await self._redis.run_command("ZREM", scope.unconfirmed_key, permit_id)

    async def claim_queue_rebuild(self) -> bool:
        """Return True to one caller after a flush or restart of Redis, and once to each caller during an outage.

        That caller must call `report_rebuild` regularly until it is done, or another caller takes over.
        """
        is_claimed = await self._redis.try_script(
            lua.CLAIM_REBUILD, [REBUILD_CLAIM_KEY], self._owner_id, TAKEOVER_TIMEOUT_MS
        )
        self._failed_claim_count = self._failed_claim_count + 1 if is_claimed is None else 0
        return bool(is_claimed) or self._failed_claim_count == 2

    async def report_rebuild(self, is_done: bool) -> None:
        """Extend this limiter's claim on the rebuild, permanently if it `is_done`."""
        extension_ms = 0 if is_done else TAKEOVER_TIMEOUT_MS
        await self._redis.try_script(lua.EXTEND_REBUILD_CLAIM, [REBUILD_CLAIM_KEY], self._owner_id, extension_ms)
