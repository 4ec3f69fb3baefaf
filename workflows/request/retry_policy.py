"""When a delivery may be attempted again. Pure: it reads no clock and calls no Temporal API."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ...core.delivery import Kind, Outcome
from ...core.plan import DeliveryTarget
from ...core.validation import DAY_SECONDS

# A throttled attempt consumes no retry. This bound keeps the history far below Temporal's limit.
MAX_THROTTLED_ATTEMPTS = 300
MAX_THROTTLE_BACKOFF_SECONDS = 600
# During an outage a delivery skips its retries for up to `MAX_SKIPPED_SECONDS`, if that saves `MIN_SKIPPED_SECONDS`.
MIN_SKIPPED_SECONDS, MAX_SKIPPED_SECONDS = 30.0, 180.0


class Backoff(NamedTuple):
    """The delay before the next attempt. `seconds` gets jitter; `minimum_seconds` is the provider's `Retry-After`."""

    seconds: float
    minimum_seconds: float


@dataclass
class DeliveryRetryPolicy:
    """The retry state of one delivery. It prevents silent duplicates: see `may_attempt_at`."""

    has_extra_repeat: bool = False  # for a P0 to a person, a lost page is worse than a duplicate
    outcome_unknown_since: float | None = None  # the start of the first attempt that may have arrived
    is_repeat_authorized: bool = False  # the next attempt is made even if an earlier one may have arrived
    retry_count: int = 0
    throttle_count: int = 0

    def take_backoff(self, target: DeliveryTarget, outcome: Outcome) -> Backoff | None:
        """Count the failed `outcome`, and return the delay before the next attempt, or None if none is allowed."""
        minimum_seconds = min(outcome.retry_after or 0, DAY_SECONDS)
        if outcome.kind is Kind.THROTTLED:
            self.throttle_count += 1
            backoff_seconds = min(0.5 * 1.3**self.throttle_count, MAX_THROTTLE_BACKOFF_SECONDS)
            return Backoff(backoff_seconds, minimum_seconds) if self.throttle_count <= MAX_THROTTLED_ATTEMPTS else None
        if outcome.kind is Kind.REFUSED or self.retry_count >= len(target.retry_delays_seconds):
            return None
        self.retry_count += 1
        return Backoff(target.retry_delays_seconds[self.retry_count - 1], minimum_seconds)

    def list_skippable_delays(self, target: DeliveryTarget) -> list[float]:
        """Return the upcoming retry delays to skip during an outage, when a backlog's retries slow every channel."""
        delays = target.retry_delays_seconds[self.retry_count :]
        skippable = delays[: sum(total <= MAX_SKIPPED_SECONDS for total in accumulate(delays))]
        return skippable if sum(skippable) >= MIN_SKIPPED_SECONDS else []

    def get_repeat_deadline(self, target: DeliveryTarget) -> float | None:
        """Return when `target` stops deduplicating the unknown attempt, or None if no deadline applies."""
        if self.outcome_unknown_since is None or self.is_repeat_authorized:
            return None
        return self.outcome_unknown_since + target.dedup_window_seconds

    def may_attempt_at(self, target: DeliveryTarget, at: float) -> bool:
        """Return whether an attempt at the time `at` is deduplicated or authorized, or cannot be a duplicate."""
        deadline = self.get_repeat_deadline(target)
        return deadline is None or at < deadline

    def take_extra_repeat(self) -> bool:
        """Authorize a repeat if the extra one is unused, or else revoke authorization. Return the new state."""
        self.is_repeat_authorized, self.has_extra_repeat = self.has_extra_repeat, False
        return self.is_repeat_authorized
