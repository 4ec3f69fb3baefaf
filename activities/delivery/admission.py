"""Decides whether an attempt may start now: holds, channel health and the rate limiter's wait queue."""

import time
from dataclasses import dataclass, field
from typing import Any

from ...channels.base import Channel
from ...core.attempts import AdmitInput, AttemptResult, Completed, Deferred, DeliveryRef, Diverted, Wait
from ...core.config.rules import hash_to_fraction
from ...core.delivery import Kind
from ...core.observability.metrics import THROTTLES
from ...core.validation import HOUR_SECONDS, MINUTE_SECONDS
from ...routing.holds import find_hold
from ...services.channel_health import HealthTracker, uses_configured_endpoint
from ...services.live_config import LiveConfig
from ...stores.redis.limiter import ChannelLimiter

OUTAGE_FAILURE_COUNT = 20  # consecutive failures
OUTAGE_PROBE_INTERVAL_SECONDS = 1.0


@dataclass
class AdmissionController:
    """Runs before every attempt, and learns from its result. Holds and channel health are read from memory."""

    live_config: LiveConfig
    health: HealthTracker
    limiter: ChannelLimiter
    _probed_at: dict[str, float] = field(default_factory=dict)  # by channel

    async def find_hold(self, ref: DeliveryRef) -> Wait | None:
        """Return the agent's pause or the recipient's quiet hours, if either applies to `ref` now."""
        return find_hold(await self.live_config.load_policy(), ref, time.time())

    async def check_admission(self, attempt: AdmitInput) -> Deferred | Diverted | None:
        """Return the hold or the unhealthy channel that prevents `attempt`, or None."""
        if (hold := await self.find_hold(attempt)) and not attempt.is_recall:
            return Deferred(hold)
        health, envelope = self.health.get_health(attempt.channel), attempt.envelope
        if health.traffic_share == 1 or not uses_configured_endpoint(attempt) or not self._has_usable_fallback(attempt):
            return None
        is_in_share = hash_to_fraction([envelope.agent_id, envelope.event_thread_id]) < health.traffic_share
        if is_in_share or (attempt.is_retry and not health.is_open) or self.health.take_probe(attempt.channel):
            return None
        return Diverted()

    async def acquire_permit(self, attempt: AdmitInput, channel: Channel[Any]) -> Deferred | Diverted | None:
        """Run `check_admission`, then take a permit on `channel` or join its wait queue. None: `attempt` may start."""
        if rejection := await self.check_admission(attempt):
            return rejection
        if (ahead_count := await self.limiter.acquire_permit(attempt, channel.settings)) is None:
            return None
        THROTTLES.add(channel=channel.name, cause="line")
        reason = f"in the wait queue of {channel.name}, behind {ahead_count}"
        return Deferred(Wait(MINUTE_SECONDS + 4 * ahead_count, reason))

    async def record_result(self, attempt: AdmitInput, channel: Channel[Any], result: AttemptResult) -> None:
        """Update the state of `channel` from `result`, and set that result's two health flags.

        A throttled attempt pauses the channel. A refusal concerns only its message, so it does not count.
        """
        if not isinstance(result, Completed) or result.deduplicated:
            return
        kind = result.outcome.kind
        if kind is Kind.THROTTLED:
            await self.limiter.pause_channel(channel.name, min(result.outcome.retry_after or 1.0, HOUR_SECONDS))
        elif kind is not Kind.REFUSED and uses_configured_endpoint(attempt):
            is_success = kind in (Kind.SENT, Kind.PART)
            self.health.record_attempt(channel.name, is_success, result.duration_seconds, channel.settings.timeout)
            is_breaker_open = not is_success and self.health.get_health(channel.name).is_open
            result.is_channel_unhealthy = is_breaker_open and self._has_usable_fallback(attempt)
            result.is_channel_down = kind is Kind.RETRY and self._can_defer_retries(attempt)

    def _has_usable_fallback(self, attempt: AdmitInput) -> bool:
        """If every fallback's circuit breaker is open too, the delivery stays, for whichever retry comes first."""
        channels = attempt.fallback_channels
        return attempt.has_fallback and not (
            channels and all(self.health.get_health(name).is_open for name in channels)
        )

    def _can_defer_retries(self, attempt: AdmitInput) -> bool:
        """In an outage, one failed delivery a second keeps its retry schedule, as a probe for the recovery."""
        if self.health.get_health(attempt.channel).streak > -OUTAGE_FAILURE_COUNT or attempt.envelope.priority == "P0":
            return False
        if (now := time.monotonic()) - self._probed_at.get(attempt.channel, 0) >= OUTAGE_PROBE_INTERVAL_SECONDS:
            self._probed_at[attempt.channel] = now
            return False
        self.health.failing_channels.add(attempt.channel)
        return True
