"""The signals, queries and activity data of the thread workflow.

Histories store these types. `field(name=...)` gives the stored name of a field, which must never change.
"""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field

from .delivery import Callback
from .plan import Plan

# Versions of a `QueueEntry`. An eager send uses the first two, and its workflow counts on from the second.
# A workflow task that is run again counts on from the third, above any version that the lost task can have used.
SENDING_VERSION, DELIVERED_VERSION, RERUN_VERSION = 1, 2, 1000


class QueueEntry(Struct):
    """A request's state in its thread's queue. A higher `version` replaces a lower one."""

    key: str
    run_id: str
    version: int = 0  # 0 comes from the client, which fixes the order before it acknowledges the request
    # The channels on which it holds a position in the order. None: it is not routed yet, so it holds all.
    ordered_channels: list[str] | None = field(name="lanes", default=None)
    channels: list[str] = []  # every channel that it may use
    response_channels: list[str] = field(name="listens", default=[])  # those on which it waits for a response
    step: int = 0  # the step that waits for the response
    # It receives the callbacks that name it, even while it waits for none.
    receives_callbacks: bool = field(name="follows", default=False)
    task_id: str | None = None
    sequence: int | None = None
    gap_timeout_seconds: float | None = field(name="gap_timeout", default=None)
    traceparent: str | None = None
    callback_url: str | None = None
    batch_run_id: str | None = field(name="batch", default=None)  # the batch that it came in
    # It accepted a `PermitOffer`, or skips the order, and so waits for no `SendPermit`.
    has_send_permit: bool = field(name="has_turn", default=False)

    @property
    def wants_callbacks(self) -> bool:
        """Whether the thread may have to forward a callback to it."""
        return bool(self.response_channels) or self.receives_callbacks

    @property
    def is_batch_placeholder(self) -> bool:
        """Whether it is a batch's own entry, which reserves a position for the batch's items until version 1."""
        return self.batch_run_id == self.run_id


def build_queue_entry(plan: Plan, run_id: str, version: int, has_send_permit: bool) -> QueueEntry:
    """Return the entry of the routed request `run_id`, holding no position and waiting for no response."""
    envelope = plan.envelope
    return QueueEntry(
        envelope.envelope_id,
        run_id,
        version,
        ordered_channels=[],
        channels=plan.list_channels(),
        task_id=envelope.task_id,
        sequence=envelope.sequence,
        gap_timeout_seconds=plan.gap_timeout_seconds,
        traceparent=envelope.traceparent,
        callback_url=plan.callback_url,
        has_send_permit=has_send_permit,
    )


class PermitOffer(Struct):
    """The thread's answer, through Redis, to the entry of a request whose channels it does not know yet."""

    run_id: str
    # The channels that earlier requests hold. None: all of them.
    blocked_channels: list[str] | None = field(name="taken", default=None)
    predecessor_run_id: str | None = field(name="after", default=None)  # the run that must be delivered first


class SendPermit(Struct):
    """The thread's answer to a `QueueEntry`: no earlier request is left on `channels`."""

    channels: list[str] = field(name="lanes", default=[])
    note: str | None = None  # for the request's timeline
    refusal: str | None = None  # why the thread rejects the request


class PermitNotification(Struct):
    """A `permit`, and the run of the request `key` that it is for."""

    key: str
    run_id: str
    permit: SendPermit


@dataclass
class Event:
    """An event of a thread, as agents receive it."""

    event_id: str
    type: str
    thread_id: str
    envelope_id: str | None = None
    task_id: str | None = None
    data: Any = None
    channel: str | None = None
    verdict: str | None = None  # a callback's own `type`
    user: str | None = None  # who wrote a reply, if the provider authenticates that
    time: str = ""
    cursor: str = ""


@dataclass
class EventList:
    """A thread's `events`, and the `cursor` from which to continue reading."""

    events: list[Event]
    cursor: str


class EventRecord(Struct):
    """An event, with what its thread needs to route and push it."""

    event: Event
    callback_url: str | None = None  # the request's own
    push: bool = False  # the configuration gives the agent a push destination
    traceparent: str | None = None
    step: int | None = None  # the saga step that a callback refers to
    person: str | None = None  # the named person who wrote a reply


class ThreadUpdate(Struct):
    """The argument of the one signal that adds to a thread: a request's new `entry`, event `records`, or both."""

    agent_id: str
    thread_id: str
    entry: QueueEntry | None = field(name="place", default=None)
    records: list[EventRecord] = field(name="posts", default=[])


class EventSlice(Struct):
    """The events after a cursor: either the `records`, or the page workflow whose input holds them."""

    records: list[EventRecord] = field(name="posts", default=[])
    page_workflow_id: str | None = field(name="page", default=None)
    read_cursor: int = field(name="read", default=0)


class PushInput(Struct):
    """The input of `push_events`: push the events of `event_slice` that follow the cursor `after`."""

    agent_id: str
    after: int
    event_slice: EventSlice = field(name="excerpt")


class PushResult(Struct):
    """The result of `push_events`."""

    cursor: int  # every event up to this one was pushed, or cannot be
    last_unpushed_cursor: int = field(name="kept", default=0)  # the last event that only polling can read
    failed_cursor: int = field(name="failed", default=0)  # the event whose push failed and is to be retried
    retry_delays_seconds: list[float] = field(name="retry", default=[])
    retry_after: float | None = None


class UnmatchedCallback(Struct):
    """A callback that names only a provider reference which no request has reported yet."""

    channel: str
    callback: Callback
