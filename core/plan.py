"""A request as it enters its workflow, and the plan that routing makes for it.

Histories store these types. A new field needs a default, and `field(name=...)` gives the stored name of a
field, which must never change.
"""

from typing import Any

from msgspec import Struct, field

from .delivery import Envelope


class Submission(Struct):
    """The input of the request workflow."""

    request: dict[str, Any]  # `Request.to_stored_dict()`
    resend_of: str | None = None  # the key of the delivered request that operators asked to send again
    # When its batch made an attempt that may have arrived.
    outcome_unknown_since: float | None = field(name="unsure_since", default=None)
    traceparent: str | None = None
    format: int = 1


class Ownership(Struct):
    """Who submitted what under a key. It is in the workflow's encrypted memo, so reading it needs no worker."""

    agent_id: str
    content_hash: str = field(name="content")
    thread_id: str | None = None
    callback_url: str | None = None
    traceparent: str | None = None


class DeliveryTarget(Struct):
    """One channel and address, with the channel's settings at the time of routing."""

    channel: str
    to: list[str] = []
    trusted_to: bool = False
    reason: str = ""  # why routing chose it, for the timeline
    user: str | None = None  # the person whose address `to` is
    error: str | None = field(name="problem", default=None)  # why nothing can be sent to this target
    # For a timed fallback: it starts this long after acceptance, unless the message was acknowledged.
    start_after_seconds: float | None = field(name="after", default=None)
    retry_delays_seconds: list[float] = field(name="retry", default=[])
    timeout_seconds: float = field(name="timeout", default=15.0)
    dedup_window_seconds: float = field(name="dedup_window", default=0.0)
    for_people: bool = False
    safe_compensation: bool = False
    capabilities: list[str] = field(name="abilities", default=[])  # of: status, recall, show_outcome
    poll_interval_seconds: float | None = field(name="poll_every", default=None)  # set if a verdict is polled for
    digest_window_seconds: float | None = field(name="digest", default=None)  # set if it is sent in a digest


class RecipientPlan(Struct):
    """One recipient's copy of a message: its primary target, followed by its fallbacks."""

    delivery_id_part: str = field(name="part")
    targets: list[DeliveryTarget] = field(name="hops")
    person: str | None = None  # the named approver who is asked
    # For an escalation tier: asked only if nobody has responded this long after the first approver was asked.
    ask_after_seconds: float | None = field(name="after", default=None)


class ResponseSpec(Struct):
    """The response that a step waits for: the request's `expect`, after routing."""

    type: str
    timeout_seconds: float = field(name="timeout", default=0.0)
    quorum: int = 1
    choices: list[str] = []
    reminder_interval_seconds: float | None = field(name="remind_every", default=None)
    optional: bool = False  # the agent expects nothing, but an acknowledgement stops the timed fallbacks


class StepPlan(Struct):
    """One message with its recipients, its expected response and its compensation."""

    recipients: list[RecipientPlan] = field(name="legs")
    payload_path: str = field(name="source", default="payload")  # a dotted path into the request
    name: str | None = None
    expect: ResponseSpec | None = None
    compensation: list[RecipientPlan] = field(name="undo", default=[])
    compensation_payload_path: str = field(name="undo_source", default="")
    # The compensation names no channel or address, so it goes wherever the step was delivered.
    compensation_follows_delivery: bool = field(name="undo_follows", default=False)
    # The indexes of the steps whose results the payload, and the compensation's payload, reference.
    referenced_steps: list[int] = field(name="uses", default=[])
    compensation_referenced_steps: list[int] = field(name="undo_uses", default=[])

    def list_response_channels(self) -> list[str]:
        """Return the channels on which a callback or reply can settle this step. An approval has none."""
        if not self.expect or self.expect.type == "approval":
            return []
        return sorted({target.channel for recipient in self.recipients for target in recipient.targets})

    def get_primary_channels(self) -> set[str]:
        """Return the channel of each recipient's first target. A thread keeps its order on these."""
        return {recipient.targets[0].channel for recipient in self.recipients}


class Plan(Struct):
    """All that the workflow needs to execute a request without reading the configuration."""

    envelope: Envelope
    steps: list[StepPlan] = []
    refusal: str | None = None  # why the request as a whole is not allowed
    saga: bool = False
    escalate_failure: bool = True  # False: after a failure a saga compensates, and a notice closes
    is_static: bool = field(name="static", default=True)  # routing it again would give the same plan
    has_large_payload: bool = field(name="large", default=False)  # too large to copy into each activity's input
    ordered: bool = False
    send_at: float | None = None
    expires_at: float | None = None
    stuck_after_seconds: float = field(name="stuck_after", default=1800.0)
    gap_timeout_seconds: float = field(name="gap_timeout", default=30.0)
    callback_url: str | None = None
    approval_step_count: int = field(name="gates", default=0)  # `steps` starts with this many approvals from rules
    notes: list[str] = []  # routing decisions for the timeline, in addition to each target's `reason`

    @property
    def is_single_message(self) -> bool:
        """Whether it is one message that is no saga, expects no response and joins no digest."""
        if self.saga or len(self.steps) != 1 or self.steps[0].expect:
            return False
        return not any(target.digest_window_seconds for plan in self.steps[0].recipients for target in plan.targets)

    @property
    def single_target(self) -> DeliveryTarget | None:
        """The target, if the plan is a single unscheduled message to one valid target with no fallback."""
        if not self.is_single_message or self.send_at or len(self.steps[0].recipients) > 1:
            return None
        target, *fallbacks = self.steps[0].recipients[0].targets
        return None if target.error or fallbacks else target

    def get_step_number(self, index: int) -> int:
        """Return the number that callers see for `steps[index]`.

        The agent's steps keep their numbers, so the approval steps that precede them are numbered last.
        """
        return (index - self.approval_step_count) % len(self.steps)

    def list_channels(self) -> list[str]:
        """Return every channel on which the plan may send, compensations included."""
        recipients = [recipient for step in self.steps for recipient in (*step.recipients, *step.compensation)]
        return list(dict.fromkeys(target.channel for plan in recipients for target in plan.targets if not target.error))


class RouteInput(Struct):
    """The input of `route`, which returns the plan and makes the first attempt if it can be made at once."""

    submission: Submission
    accepted_at: float
    now: float
    is_first_run: bool  # no workflow task has run before this one, and no signal has arrived


class RouteResult(Struct):
    """The result of `route`."""

    plan: Plan
    is_first_run: bool = False
    had_send_permit: bool = field(name="had_turn", default=False)  # it got its thread's permit through Redis
    eager_result: Any = field(name="result", default=None)  # the first attempt's `AttemptResult`, if one was made
    has_left_thread: bool = field(name="has_left", default=False)  # it is delivered, and its thread was told


class RerouteInput(Struct):
    """The input of `reroute`, which rebuilds `target` for a replay, with an operator's `channel` and `to`."""

    target: DeliveryTarget
    person: str | None = None
    channel: str | None = None
    to: list[str] | None = None
