"""The interface types between the engine and a channel: a delivery, its outcome, and an inbound callback."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

MAX_CALLBACK_BYTES = 256_000


@dataclass
class Envelope:
    """The metadata of a request: its key, agent, thread, task and priority."""

    envelope_id: str
    agent_id: str
    thread_id: str | None = None
    task_id: str | None = None
    sequence: int | None = None
    intent: str | None = None
    priority: str = "P2"
    traceparent: str | None = None

    @property
    def event_thread_id(self) -> str:
        """The thread that receives this request's events: `thread_id`, or else one named after the request's key."""
        return self.thread_id or self.envelope_id


@dataclass
class Prompt:
    """How the recipient can respond to a message that expects a response from a person."""

    type: str  # approval, answer or ack
    link: str  # a secret for one person: put it into the message, and nowhere else
    round: str  # a short ID of the question; a native button returns it in `Callback.round`
    choices: list[str] = field(default_factory=list)


@dataclass
class Delivery:
    """One message for a channel to send."""

    id: str  # the same on every attempt
    envelope: Envelope
    payload: dict[str, Any]
    to: list[str] = field(default_factory=list)  # empty: the channel's default recipients
    # False when the agent chose `to`; a URL in it must then pass the address guard.
    trusted_to: bool = False
    reply_url: str | None = None
    compensates: str | None = None
    prompt: Prompt | None = None
    # `Outcome.progress` of the last attempt: which parts or recipients are done.
    progress: dict[str, Any] = field(default_factory=dict)
    trace_headers: dict[str, str] = field(default_factory=dict)


class Kind(StrEnum):
    """The classification of an attempt's outcome, which determines whether it is retried."""

    SENT = "sent"
    PART = "part"  # one part of a long message was sent; call `send` again with `progress` for the next
    RETRY = "retry"  # certainly not sent, and retryable
    THROTTLED = "throttled"  # not sent, because of a rate limit: pauses the channel, and consumes no retry
    REFUSED = "refused"  # not sent, and not retryable
    UNKNOWN = "unknown"  # may have arrived


@dataclass
class Outcome:
    """The result of one attempt, as a channel reports it."""

    kind: Kind
    code: str = ""  # stable and free of personal data, such as http_503
    detail: str = ""  # the provider's message, for people to read
    response: Any = None  # the provider's response as JSON, for the agent and later saga steps
    receipt: str | None = None  # the provider's ID for the message
    # Further IDs by which the provider's callbacks may refer to this message.
    references: list[str] = field(default_factory=list)
    retry_after: float | None = None
    progress: dict[str, Any] = field(default_factory=dict)


@dataclass
class Report:
    """A provider's response to a status query about an earlier send. The defaults mean that it does not know."""

    arrived: bool | None = None
    detail: str = ""
    # A polled verdict, for a request that expects a callback from a provider that sends none.
    type: str | None = None
    data: Any = None


@dataclass
class Callback:
    """One authenticated event from a provider.

    It identifies its conversation by `thread_id` or `envelope_id`, or else by `reference`, which is the `receipt` or
    one of the `references` of an earlier outcome. If several sends match, the newest is used.
    """

    # callback: a system's response, which settles a request that expects one.
    # reply: a person's text. click: a native button. receipt: a delivery report, which settles nothing.
    kind: Literal["callback", "reply", "click", "receipt"]
    event_id: str  # the same when the provider redelivers the event
    type: str = ""  # the verdict; "rejected" fails the step. For a click, an `Action`
    data: Any = None  # a reply, and a click on a choice, carry {"text": ...}
    thread_id: str | None = None
    envelope_id: str | None = None
    agent_id: str | None = None
    reference: str | None = None
    # The person's address on this channel. Set it only if the provider authenticates it.
    user: str | None = None
    round: str | None = None
