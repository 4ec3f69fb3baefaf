"""A health score and a circuit breaker for each channel.

An attempt updates this process's copy immediately, with no I/O. A background task applies the same updates to the copy
in Redis, which all processes share. While Redis is unavailable, each process uses only its own observations.
"""

import asyncio
import json
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct, field
from msgspec.structs import replace

from ..core.attempts import DeliveryRef
from ..core.observability.metrics import CHANNEL_HEALTH
from ..core.serialization import convert_to_type, encode_json
from ..stores.redis.connection import RedisConnection, RedisUnavailable, build_redis_key

SYNC_INTERVAL_SECONDS = 0.5
SMOOTHING_FACTOR = 0.1  # the weight of the latest attempt in a moving average
HEALTHY_SCORE, FAILING_SCORE = 0.7, 0.4  # between these, a growing share of the traffic is diverted
FAILURES_TO_OPEN, SUCCESSES_TO_CLOSE = 5, 2
PROBE_INTERVAL_SECONDS = 1.0
MIN_STALLED_SEND_COUNT, MIN_STALL_SECONDS = 3, 3.0
_HEALTH_KEY = build_redis_key("health", "channels")


def _update_average(average: float, sample: float) -> float:
    return average + SMOOTHING_FACTOR * (sample - average)


class ChannelHealth(Struct, frozen=True):
    """A channel's moving averages and circuit breaker. `field(name=...)` gives a field's name in Redis."""

    success_rate: float = field(name="success", default=1.0)
    latency_seconds: float = field(name="latency", default=0.0)  # of the successful attempts
    timeout_ratio: float = field(name="slowness", default=0.0)  # an attempt's duration divided by its timeout
    streak: int = 0  # consecutive successes; negative for consecutive failures
    is_open: bool = field(name="open", default=False)

    @property
    def score(self) -> float:
        """From 0 to 1: the success rate, reduced by up to half for slow attempts."""
        return self.success_rate * (1 - self.timeout_ratio / 2)

    @property
    def traffic_share(self) -> float:
        """The fraction of the traffic with a fallback that stays on this channel."""
        return 0 if self.is_open else min(max((self.score - FAILING_SCORE) / (HEALTHY_SCORE - FAILING_SCORE), 0), 1)

    def with_attempt(self, is_success: bool, seconds: float, timeout_seconds: float) -> "ChannelHealth":
        """Return the health after an attempt that took `seconds` of its `timeout_seconds`."""
        streak = max(self.streak, 0) + 1 if is_success else min(self.streak, 0) - 1
        latency = _update_average(self.latency_seconds or seconds, seconds) if is_success else self.latency_seconds
        timeout_ratio = _update_average(self.timeout_ratio, min(seconds / timeout_seconds, 1) if timeout_seconds else 1)
        updated = ChannelHealth(_update_average(self.success_rate, is_success), latency, timeout_ratio, streak)
        if self.is_open and streak >= SUCCESSES_TO_CLOSE:
            return replace(updated, success_rate=max(updated.success_rate, 0.8), timeout_ratio=0)
        return replace(updated, is_open=self.is_open or streak <= -FAILURES_TO_OPEN or updated.score < FAILING_SCORE)

    def with_stall(self) -> "ChannelHealth":
        """Return the health with the breaker open, for a channel whose sends hang."""
        return replace(self, is_open=True, success_rate=min(self.success_rate, FAILING_SCORE), streak=0)


HealthUpdate = Callable[[ChannelHealth], ChannelHealth]
_INITIAL_HEALTH = ChannelHealth()


def uses_configured_endpoint(ref: DeliveryRef) -> bool:
    """Return False if `ref.to` has a URL. That is another server, which can fail while the channel's is healthy."""
    return "://" not in " ".join(ref.to)


class HealthTracker:
    """This process's view of the health of every channel. Its dicts are keyed by channel name."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._health: dict[str, ChannelHealth] = {}
        self.failing_channels: set[str] = set()  # the channels whose failed requests this process must wake on recovery
        self._unsynced_updates: defaultdict[str, deque[HealthUpdate]] = defaultdict(lambda: deque(maxlen=50))
        self._probed_at: dict[str, float] = {}
        self._succeeded_at: dict[str, float] = {}
        self._in_flight: defaultdict[str, dict[object, float]] = defaultdict(dict)  # the start time of each send

    def get_health(self, channel: str) -> ChannelHealth:
        """Return the health of `channel`, with no I/O. A channel without attempts is healthy."""
        return self._health.get(channel, _INITIAL_HEALTH)

    def record_attempt(self, channel: str, is_success: bool, seconds: float, timeout_seconds: float) -> None:
        """Count an attempt on `channel` that took `seconds` of its `timeout_seconds`."""
        self._apply_update(channel, lambda health: health.with_attempt(is_success, seconds, timeout_seconds))
        (self._succeeded_at if is_success else self._probed_at)[channel] = time.monotonic()

    def take_probe(self, channel: str) -> bool:
        """Return whether one message may probe the failing `channel` now: once per interval, or after a success."""
        now, probed_at = time.monotonic(), self._probed_at.get(channel, 0)
        if now - probed_at < PROBE_INTERVAL_SECONDS and self._succeeded_at.get(channel, 0) <= probed_at:
            return False
        if self.get_health(channel).is_open and any(at >= probed_at > 0 for at in self._in_flight[channel].values()):
            return False  # on a channel that hangs, every probe has an unknown outcome, so allow one at a time
        self._probed_at[channel] = now
        return True

    @contextmanager
    def track_in_flight(self, ref: DeliveryRef) -> Iterator[None]:
        """Wrap the send of `ref`, so that a channel that hangs is detected before its timeout."""
        start_times, token = self._in_flight[ref.channel], object()
        if uses_configured_endpoint(ref):
            start_times[token] = time.monotonic()
        try:
            yield
        finally:
            start_times.pop(token, None)

    async def run_sync_loop(self, list_channels: Callable[[], Collection[str]]) -> None:
        """Until cancelled, detect stalls, sync with Redis, and export the scores of `list_channels()` as a metric."""
        while True:
            self._detect_stalls()
            with suppress(RedisUnavailable):
                await self.sync_with_redis()
            CHANNEL_HEALTH.values = {channel: self.get_health(channel).score for channel in list_channels()}
            await asyncio.sleep(SYNC_INTERVAL_SECONDS)

    async def sync_with_redis(self) -> None:
        """Apply this process's updates to the shared health, and adopt the result. Raises `RedisUnavailable`.

        Two workers can overwrite each other's updates of one interval, which a moving average tolerates.
        """
        async with self._redis.use_client() as client:
            stored = await client.hgetall(_HEALTH_KEY)
            shared = {name.decode(): convert_to_type(json.loads(raw), ChannelHealth) for name, raw in stored.items()}
            changed = {}
            for channel in shared.keys() | self._health.keys():
                updates = self._unsynced_updates.pop(channel, ())
                if health := shared.get(channel):
                    for update in updates:
                        health = update(health)
                    self._health[channel] = health
                if updates or not health:
                    changed[channel] = encode_json(self._health[channel])
            if changed:
                await client.hset(_HEALTH_KEY, mapping=changed)

    def _apply_update(self, channel: str, update: HealthUpdate) -> None:
        self._health[channel] = update(self.get_health(channel))
        self._unsynced_updates[channel].append(update)

    def _detect_stalls(self) -> None:
        for channel, start_times in self._in_flight.items():
            health = self.get_health(channel)
            cutoff = time.monotonic() - max(MIN_STALL_SECONDS, 3 * health.latency_seconds)
            is_stalled = sum(started_at < cutoff for started_at in start_times.values()) >= MIN_STALLED_SEND_COUNT
            if is_stalled and not health.is_open and self._succeeded_at.get(channel, 0) < cutoff:
                self._apply_update(channel, ChannelHealth.with_stall)
