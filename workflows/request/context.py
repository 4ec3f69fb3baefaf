"""The state that all parts of one request's workflow share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from temporalio import workflow

from ...core.digests import DigestResult
from ...core.plan import Plan
from ...core.serialization import parse_signal_argument
from ...core.status import Status
from ..scheduler import WorkflowScheduler, get_earliest, is_past_deadline
from ..timeline import MAX_DETAIL_LENGTH, Timeline
from .thread_client import ThreadClient


@dataclass
class StopCause:
    """Why a request stops early, and the `status` that it should close with."""

    status: Status
    reason: str
    by_operator: bool = False


class ReceivedSignals:
    """The signals that a request has received."""

    def __init__(self) -> None:
        self.pending: list[tuple[str, tuple[Any, ...]]] = []  # the name and arguments of those not yet dispatched
        self.wakeup_counts: Counter[str] = Counter()  # by delivery ID; "" counts for every delivery
        self.digest_results: dict[str, DigestResult] = {}  # by delivery ID

    def handle_digest_result(self, *args: Any) -> None:
        """Store the `DigestResult` that is the argument of a `DIGEST_RESULT` signal."""
        if result := parse_signal_argument(args, DigestResult):
            self.digest_results[result.delivery_id] = result

    def count_wakeups(self, delivery_id: str) -> int:
        """Return how many `CHANNEL_PERMIT` signals have told `delivery_id` to ask for admission again."""
        return self.wakeup_counts[delivery_id] + self.wakeup_counts[""]


@dataclass(eq=False)
class RequestContext:
    """A routed `request` with its plan, timeline and thread. `publish_status` updates the search attributes."""

    request: dict[str, Any]
    plan: Plan
    thread: ThreadClient
    scheduler: WorkflowScheduler
    timeline: Timeline
    signals: ReceivedSignals
    publish_status: Callable[[], None]

    def __post_init__(self) -> None:
        self.accepted_at = workflow.info().start_time.timestamp()
        self.stop_cause: StopCause | None = None
        self.is_compensating = False
        self._round_count = 0

    @property
    def is_dropped(self) -> bool:
        """Whether the request must close at once, without compensation."""
        return self.stop_cause is not None and self.stop_cause.status is Status.DROPPED

    @property
    def expires_at(self) -> float | None:
        """The request's expiry time, which no longer applies once it is stopping or compensating."""
        return None if self.stop_cause or self.is_compensating else self.plan.expires_at

    def create_round_id(self) -> str:
        """Return a new ID that binds links and decisions to one question.

        It contains part of the run ID, so that it is invalid for a later request with the same key.
        """
        self._round_count += 1
        return f"{workflow.info().run_id.replace('-', '')[-12:]}.{self._round_count}"

    def request_stop(self, cause: StopCause) -> None:
        """Stop the request for `cause`. The first cause is kept, unless a later one comes from an operator."""
        if self.stop_cause is None or cause.by_operator:
            self.stop_cause, cause.reason = cause, cause.reason[:MAX_DETAIL_LENGTH]
            self.timeline.add("note", cause.reason)

    def stop_if_expired(self) -> None:
        """Stop the request if `expires_at` has passed."""
        if is_past_deadline(self.expires_at):
            self.request_stop(StopCause(Status.EXPIRED, "expires_at has passed"))

    async def wait_until(self, condition: Callable[[], object], deadline: float | None = None) -> bool:
        """Wait for `condition` or `deadline`, and return whether `condition` holds.

        Unlike the scheduler's wait, this first publishes the status, and stops the request when it expires.
        """
        while not condition() and not is_past_deadline(deadline):
            self.publish_status()
            await self.scheduler.wait_until(condition, get_earliest(deadline, self.expires_at))
            self.stop_if_expired()
        return bool(condition())
