"""A request as its thread knows it, and the size limits on a thread's queue."""

import math

from msgspec import Struct, field

from ...core.serialization import encode_json
from ...core.status import Status
from ...core.threads import EventRecord, QueueEntry

# All members must fit into one Temporal payload. Compressed, each takes the size of its strings plus an overhead.
MAX_QUEUE_BYTES, UNORDERED_RESERVE_BYTES, MEMBER_OVERHEAD_BYTES = 1_400_000, 200_000, 40
# A request's history must hold the callbacks that are forwarded to it. Those that can settle it have a higher limit.
MAX_FORWARDED_BYTES, MAX_SETTLING_BYTES, SIGNAL_OVERHEAD_BYTES = 10_000_000, 30_000_000, 10_000


class QueueMember(Struct):
    """A request's latest `entry`, with what the thread has sent to it."""

    entry: QueueEntry = field(name="place")
    joined_at: float
    permitted_channels: list[str] | None = field(name="told", default=None)  # None: it has had no permit yet
    note: str | None = None  # for its next permit
    has_sequence_gap: bool = field(name="in_gap", default=False)  # an earlier `sequence` of its task is missing
    offered: bool = False
    forwarded_bytes: int = field(name="forwarded", default=0)

    def reserve_forward_capacity(self, record: EventRecord) -> bool:
        """Return whether `record` may be forwarded to the request, and count it if so. The log keeps it either way."""
        is_awaited = record.event.channel in self.response_channels and record.step in (None, self.entry.step)
        can_settle = is_awaited or record.event.verdict == Status.REJECTED
        if self.forwarded_bytes > (MAX_SETTLING_BYTES if can_settle else MAX_FORWARDED_BYTES):
            return False
        self.forwarded_bytes += len(encode_json(record)) + SIGNAL_OVERHEAD_BYTES
        return True

    @property
    def was_notified(self) -> bool:
        """Whether it has received a permit, or needs none."""
        return self.permitted_channels is not None or self.entry.has_send_permit

    @property
    def response_channels(self) -> list[str]:
        """The channels on which a response can be meant for it: none while it is queued and has sent nothing."""
        return self.entry.response_channels if self.permitted_channels or not self.entry.ordered_channels else []


def estimate_size_bytes(entry: QueueEntry) -> int:
    """Return the approximate compressed size of `entry` in the thread's state."""
    strings = entry.key, entry.task_id, entry.callback_url, entry.traceparent
    return MEMBER_OVERHEAD_BYTES + sum(len((text or "").encode()) for text in strings)


def get_capacity_bytes(entry: QueueEntry) -> float:
    """Return the queue size up to which `entry` is accepted.

    An unordered request, such as a P0, is accepted when ordered ones are not; and always, if it leaves at once.
    """
    if entry.has_send_permit or entry.is_batch_placeholder:
        return math.inf
    if entry.ordered_channels != []:
        return MAX_QUEUE_BYTES
    return MAX_QUEUE_BYTES + UNORDERED_RESERVE_BYTES if entry.wants_callbacks else math.inf
