"""The state of one delivery: one message to one target, over all its attempts and replays."""

from dataclasses import dataclass
from typing import Any

from ...core.attempts import (
    ATTEMPT_OVERHEAD_SECONDS,
    AttemptResult,
    DeliveryRef,
    MessageSpec,
    NotStarted,
    PromptSpec,
    parse_result,
)
from ...core.delivery import Outcome
from ...core.plan import DeliveryTarget
from ...core.status import Status
from ...core.templates import get_by_path
from ...core.views import DeliveryView
from .context import RequestContext
from .retry_policy import DeliveryRetryPolicy


@dataclass
class MessageContent:
    """What a delivery sends, whatever its target. The fields are those of `SendInput`."""

    step: int
    payload: dict[str, Any] | None
    payload_path: str
    step_results: dict[str, Any] | None
    prompt: PromptSpec | None = None
    compensates: str | None = None
    recall: Outcome | None = None


def build_content(
    context: RequestContext, step: int, payload_path: str, step_results: dict[str, Any] | None
) -> MessageContent:
    """Return the content at `payload_path` of the request. A large payload is left for the activity to read."""
    payload = None if context.plan.has_large_payload else get_by_path(context.request, payload_path)
    return MessageContent(step, payload, payload_path, step_results)


@dataclass
class PriorAttempt:
    """What is known of attempts before a request's first delivery started: by `route`, or by its batch."""

    eager_result: dict[str, Any] | None
    outcome_unknown_since: float | None


@dataclass(eq=False)
class DeliveryState:
    """A delivery of `content` to `target`. `DeliveryLoop` advances it."""

    context: RequestContext
    delivery_id: str
    target: DeliveryTarget
    content: MessageContent
    fallback_channels: list[str]
    may_send_locally: bool  # its first attempt may be a local activity, which can run twice
    status: Status = Status.PENDING
    detail: str = ""
    last_outcome: Outcome | None = None
    eager_result: AttemptResult | None = None  # from `route`, until the loop has handled it
    attempt_count: int = 0  # the attempts that have an outcome
    attempt_id_count: int = 0  # also counts those that ended before anything was sent
    held_seconds: float = 0.0  # the time spent in holds, which postpones timed fallbacks
    is_in_wait_queue: bool = False

    def __post_init__(self) -> None:
        plan = self.context.plan
        is_urgent_for_person = plan.envelope.priority == "P0" and self.target.for_people and not plan.saga
        self.retry_policy = DeliveryRetryPolicy(has_extra_repeat=is_urgent_for_person)

    @property
    def is_finished(self) -> bool:
        """Whether no further attempt follows without an operator's replay."""
        return self.status in (Status.DELIVERED, Status.DEAD, Status.UNKNOWN, Status.CANCELLED)

    @property
    def is_outcome_unknown(self) -> bool:
        """Whether an attempt may have arrived, and nothing has settled that yet."""
        return self.retry_policy.outcome_unknown_since is not None

    @property
    def may_have_arrived(self) -> bool:
        """Whether all or part of the message has reached the receiver, or may have."""
        is_partly_sent = self.last_outcome is not None and bool(self.last_outcome.progress)
        return self.status is Status.DELIVERED or self.is_outcome_unknown or is_partly_sent

    @property
    def may_fall_back(self) -> bool:
        """Whether it has a fallback, and using that cannot duplicate the message."""
        return bool(self.fallback_channels) and not self.is_outcome_unknown

    @property
    def activity_timeout_seconds(self) -> float:
        """The timeout of an activity that calls the channel."""
        return self.target.timeout_seconds + ATTEMPT_OVERHEAD_SECONDS

    def adopt_attempt(self, prior: PriorAttempt) -> None:
        """Continue from the attempts that `prior` describes."""
        self.eager_result = parse_result(prior.eager_result or {}, NotStarted)
        self.retry_policy.outcome_unknown_since = prior.outcome_unknown_since

    def mark_delivered(self, detail: str) -> None:
        """Finish as delivered, on evidence other than an attempt's outcome, which `detail` names."""
        self.status, self.retry_policy.outcome_unknown_since, self.detail = Status.DELIVERED, None, detail
        self.add_timeline_entry(Status.DELIVERED, detail)

    def mark_failed(self, detail: str) -> None:
        """Finish as unknown if an attempt may have arrived, and otherwise as dead. `detail` is the cause."""
        self.status, self.detail = Status.UNKNOWN if self.is_outcome_unknown else Status.DEAD, detail

    def prepare_replay(self, target: DeliveryTarget) -> None:
        """Switch to `target`. By replaying, the operators accept that the next attempt may be a duplicate."""
        if (target.channel, target.to) != (self.target.channel, self.target.to):
            self.last_outcome = None
        self.target, self.retry_policy.is_repeat_authorized = target, True

    def add_timeline_entry(self, event: str, detail: str = "", at: float | None = None, **attributes: object) -> None:
        """Add an entry for this delivery to the timeline. The arguments are those of `Timeline.add`."""
        step = self.content.step if self.context.plan.saga else None
        self.context.timeline.add(event, detail, at, channel=self.target.channel, step=step, **attributes)

    def build_ref(self) -> DeliveryRef:
        """Return the input for an activity that needs only the delivery's identity and destination."""
        return DeliveryRef(self.delivery_id, self.context.plan.envelope, self.target.channel, self.target.to)

    def build_message(self) -> MessageSpec:
        """Return the input for an activity that builds the message."""
        content = {name: value for name, value in vars(self.content).items() if name != "recall"}
        destination = self.target.channel, self.target.to, self.target.trusted_to
        envelope = self.context.plan.envelope
        return MessageSpec(self.delivery_id, envelope, *destination, last_outcome=self.last_outcome, **content)

    def build_view(self) -> DeliveryView:
        """Return the delivery as callers see it."""
        receipt = self.last_outcome and self.last_outcome.receipt
        details = self.content.step, self.target.to, self.attempt_count, receipt or None, self.detail
        return DeliveryView(self.delivery_id, self.target.channel, self.status, *details, self.content.compensates)
