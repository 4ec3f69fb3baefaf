"""A request as callers see it. The API returns these field names, and OpenAPI shows the class docstrings."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from .status import SETTLED_STATUSES, Status

MAX_PAGE_SIZE = 1000


def format_timestamp(at: float) -> str:
    """Return the Unix time `at` as ISO 8601 in UTC, with milliseconds."""
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")


@dataclass
class TimelineEntry:
    """An entry of a request's timeline. `event` is a status, or one of: accepted, vote, ignored, note."""

    time: str
    event: str
    detail: str = ""
    channel: str | None = None
    step: int | None = None
    attempt: int | None = None
    code: str | None = None
    duration_ms: float | None = None


@dataclass
class Vote:
    """One person's vote on a question or a replay."""

    by: str
    action: str
    at: str
    comment: str = ""


@dataclass
class Decision:
    """The result of a question. `by`, `at` and `comment` are those of the deciding vote."""

    action: str
    by: str
    at: str
    comment: str = ""
    votes: list[Vote] = field(default_factory=list)


@dataclass
class Question:
    """The response that a step expects, with the votes so far."""

    round: str
    type: str
    step: int
    source: str
    open: bool = True
    outcome: Status | None = None
    approvers: list[str] = field(default_factory=list)
    quorum: int = 1
    choices: list[str] = field(default_factory=list)
    votes: list[Vote] = field(default_factory=list)
    expires_at: str | None = None


@dataclass
class OperatorOptions:
    """The actions that an operator can take on the request now."""

    round: str
    actions: list[str]
    replay_votes: list[Vote] = field(default_factory=list)
    channel: str | None = None  # the corrections that those votes are for
    to: list[str] | None = None


@dataclass
class DeliveryView:
    """The state of one message on one channel. For a compensation, `undoes` is the original's delivery ID."""

    delivery_id: str
    channel: str
    status: Status
    step: int = 0
    to: list[str] = field(default_factory=list)
    attempts: int = 0
    receipt: str | None = None
    detail: str = ""
    undoes: str | None = None


@dataclass
class StepView:
    """The status and the result of one step."""

    status: str  # a `Status`, or one of: skipped, not_undone
    name: str | None = None
    response: Any = None
    receipt: str | None = None
    answer: Any = None
    question: Question | None = None


@dataclass
class RequestView:
    """The full state of a request or a batch."""

    envelope_id: str
    status: Status
    agent_id: str = ""
    thread_id: str | None = None
    task_id: str | None = None
    priority: str | None = None
    channel: str | None = None
    accepted_at: str | None = None
    closed: bool = False
    reason: str | None = None
    attempts: int = 0
    response: Any = None
    answer: Any = None
    decision: Decision | None = None
    help: OperatorOptions | None = None
    not_undone: list[int] = field(default_factory=list)
    resend_of: str | None = None
    steps: list[StepView] = field(default_factory=list)
    deliveries: list[DeliveryView] = field(default_factory=list)
    timeline: list[TimelineEntry] = field(default_factory=list)
    items: dict[str, int] | None = None  # for a batch: how many of its items have each status

    @property
    def is_settled(self) -> bool:
        """Whether it is closed, or cannot progress until a response arrives or a person acts."""
        return self.closed or self.status in SETTLED_STATUSES

    @property
    def open_question(self) -> Question | None:
        """The question that is waiting for a response, if there is one."""
        return next((step.question for step in self.steps if step.question and step.question.open), None)


@dataclass
class RequestSummary:
    """A request in a list. It comes from Temporal's visibility index, which is eventually consistent."""

    envelope_id: str
    status: Status
    agent_id: str
    accepted_at: str
    closed: bool = False
    thread_id: str | None = None
    task_id: str | None = None
    priority: str | None = None
    channel: str | None = None


@dataclass
class RequestPage:
    """One page of requests, newest first."""

    requests: list[RequestSummary]
    cursor: str | None = None  # set if there is another page


@dataclass
class Item:
    """The state of one item of a batch."""

    envelope_id: str
    status: Status
    channel: str | None = None
    detail: str = ""
    duplicate: bool = False  # an earlier batch had sent it


@dataclass
class ItemPage:
    """One page of a batch's items, in the order of submission."""

    items: list[Item]
    cursor: str | None = None  # set if there is another page


@dataclass
class SubmitResult:
    """The acknowledgement of a submission. `duplicate` is true if the key had been accepted before."""

    envelope_id: str
    duplicate: bool = False
    status: str = "accepted"
