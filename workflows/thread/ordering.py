"""A thread's queue, which decides who may send next on each channel. Pure: the caller passes the time."""

from collections.abc import Iterator

from msgspec import Struct, field, structs

from ...core.threads import PermitOffer, QueueEntry, SendPermit
from .member import MAX_QUEUE_BYTES, QueueMember, estimate_size_bytes, get_capacity_bytes

MAX_REMEMBERED_COUNT = 1000  # of departed requests, and of task sequences
REJECTED_VERSION = 10**9  # higher than the version of any later entry
QUEUE_FULL = f"the queue of its thread is full (limit {MAX_QUEUE_BYTES:,} bytes); resubmit later with a new envelope_id"


class TaskSequence(Struct):
    """Which `sequence` numbers of one task have arrived."""

    next_expected: int = field(name="due", default=1)
    received_early: list[int] = field(name="early", default=[])


class ThreadOrder(Struct):
    """The requests of one thread that hold a position in its order, or wait for a response."""

    members: dict[str, QueueMember] = {}  # by run ID, in queue order
    departed_versions: dict[str, int] = field(name="gone", default={})  # by run ID
    tasks: dict[str, TaskSequence] = {}  # by task ID
    rejected: list[QueueEntry] = field(name="turned_away", default=[])  # not yet told of their rejection
    size_bytes: int = field(name="weight", default=0)

    def update(self, entry: QueueEntry, now: float) -> None:
        """Add `entry` at the time `now`, or replace an older version. A batch's item takes its batch's position."""
        self._upsert_entry(entry, now)
        if entry.is_batch_placeholder:
            if entry.version:
                self.remove(entry.run_id)
        elif entry.batch_run_id in self.members and entry.run_id in self.members:
            run_ids = list(self.members)
            if (batch_index := run_ids.index(entry.batch_run_id)) < (item_index := run_ids.index(entry.run_id)):
                run_ids.insert(batch_index, run_ids.pop(item_index))
                self.members = {run_id: self.members[run_id] for run_id in run_ids}

    def remove(self, run_id: str) -> None:
        """Remove the member `run_id`, if it is one. Its stale entries are ignored afterwards."""
        if member := self.members.pop(run_id, None):
            self.size_bytes -= estimate_size_bytes(member.entry)
            self._record_departure(run_id, member.entry.version)

    def grant_permits(self, now: float) -> list[tuple[QueueEntry, SendPermit]]:
        """Return the permits and rejections that are new at `now`. A channel goes to the first member that holds it."""
        self._skip_expired_gaps(now)
        held_channels: set[str] = set()
        has_unrouted_predecessor = False
        permits = [(entry, SendPermit(refusal=QUEUE_FULL)) for entry in self.rejected]
        self.rejected = []
        for member in list(self.members.values()):
            entry = member.entry
            if not entry.version:
                has_unrouted_predecessor |= entry.ordered_channels is None
                continue
            channels, is_blocked = entry.ordered_channels or [], has_unrouted_predecessor or member.has_sequence_gap
            free_channels = [] if is_blocked else [channel for channel in channels if channel not in held_channels]
            held_channels.update(channels)
            new_channels = set(free_channels) - set(member.permitted_channels or [])
            if (new_channels or (member.permitted_channels is None and not channels)) and not entry.has_send_permit:
                permits.append((entry, SendPermit(free_channels, member.note)))
                member.permitted_channels, member.note = free_channels, None
                self._remove_if_idle(member)
        return permits

    def create_offers(self) -> list[PermitOffer]:
        """Return one offer for each new member that is not routed yet. Each waits for the unrouted one before it."""
        offers, predecessor_run_id = [], None
        held_channels: set[str] | None = set()
        for member in self.members.values():
            entry = member.entry
            # Other requests can still be inserted before a sequence gap, and before a batch's placeholder.
            if member.has_sequence_gap or entry.is_batch_placeholder:
                held_channels = None
            if not entry.version and not member.offered and not entry.is_batch_placeholder:
                member.offered = True
                blocked_channels = None if held_channels is None or member.note else sorted(held_channels)
                offers.append(PermitOffer(entry.run_id, blocked_channels, predecessor_run_id))
            if not entry.version:
                predecessor_run_id = entry.run_id
            elif held_channels is not None:
                held_channels.update(entry.ordered_channels or [])
        return offers

    def list_blocking_entries(self) -> list[QueueEntry]:
        """Return up to 50 entries that would block others, or keep the thread open, if they had been terminated."""
        members = list(self.members.values())
        # Thousands of threads may hold a placeholder for one batch, so only those with a waiting member probe it.
        while members and members[-1].entry.is_batch_placeholder:
            members.pop()
        return [member.entry for member in members if member.was_notified or not member.entry.version][:50]

    def get_next_gap_deadline(self) -> float | None:
        """Return the earliest time at which a member stops waiting for a missing `sequence`."""
        return min((deadline for deadline, _ in self._list_gap_deadlines()), default=None)

    def _upsert_entry(self, entry: QueueEntry, now: float) -> None:
        if not entry.wants_callbacks:
            entry = structs.replace(entry, callback_url=None, traceparent=None)
        member, run_id = self.members.get(entry.run_id), entry.run_id
        if entry.version < member.entry.version if member else entry.version <= self.departed_versions.get(run_id, -1):
            return
        added_bytes = estimate_size_bytes(entry) - (estimate_size_bytes(member.entry) if member else 0)
        is_new = not member.entry.version if member else run_id not in self.departed_versions
        if is_new and added_bytes > 0 and self.size_bytes + added_bytes > get_capacity_bytes(entry):
            self.remove(run_id)
            self.rejected.append(entry)
            return self._record_departure(run_id, REJECTED_VERSION)
        self.size_bytes += added_bytes
        if member:
            member.entry = entry
        else:
            self.members[run_id] = member = QueueMember(entry, now)
            if entry.sequence is not None and run_id not in self.departed_versions:
                self._register_sequence(member, entry.sequence)
        if member.was_notified:
            self._remove_if_idle(member)

    def _record_departure(self, run_id: str, version: int) -> None:
        self.departed_versions[run_id] = version
        if len(self.departed_versions) > MAX_REMEMBERED_COUNT:
            del self.departed_versions[next(iter(self.departed_versions))]

    def _remove_if_idle(self, member: QueueMember) -> None:
        if member.entry.ordered_channels == [] and not member.entry.wants_callbacks:
            self.remove(member.entry.run_id)

    def _register_sequence(self, member: QueueMember, sequence: int) -> None:
        task_id = member.entry.task_id or ""
        task = self.tasks[task_id] = self.tasks.pop(task_id, TaskSequence())
        if len(self.tasks) > MAX_REMEMBERED_COUNT:
            del self.tasks[next(iter(self.tasks))]
        if sequence < task.next_expected:
            member.note = f"sequence {sequence} arrived after a later one was released, so it is sent out of order"
            return
        member.has_sequence_gap = True
        if any(number > sequence for number in task.received_early):
            self._move_before_later_sequences(member, sequence)
        task.received_early.append(sequence)
        self._advance_sequence(task_id, task)

    def _iterate_gap_members(self, task_id: str) -> Iterator[tuple[int, QueueMember]]:
        for member in self.members.values():
            if member.has_sequence_gap and member.entry.sequence and (member.entry.task_id or "") == task_id:
                yield member.entry.sequence, member

    def _move_before_later_sequences(self, member: QueueMember, sequence: int) -> None:
        gap_members = self._iterate_gap_members(member.entry.task_id or "")
        if successor := next((other for number, other in gap_members if number > sequence), None):
            queue = list(self.members.values())[:-1]
            queue.insert(next(index for index, other in enumerate(queue) if other is successor), member)
            self.members = {other.entry.run_id: other for other in queue}

    def _advance_sequence(self, task_id: str, task: TaskSequence) -> None:
        received = set(task.received_early)
        while task.next_expected in received:
            task.next_expected += 1
        task.received_early = [number for number in task.received_early if number >= task.next_expected]
        for sequence, member in self._iterate_gap_members(task_id):
            member.has_sequence_gap = sequence >= task.next_expected

    def _list_gap_deadlines(self) -> list[tuple[float, QueueMember]]:
        waiting = (
            member for member in self.members.values() if member.has_sequence_gap and member.entry.ordered_channels
        )
        return [(member.joined_at + (member.entry.gap_timeout_seconds or 0), member) for member in waiting]

    def _skip_expired_gaps(self, now: float) -> None:
        for deadline, member in self._list_gap_deadlines():
            if deadline <= now and member.has_sequence_gap and (sequence := member.entry.sequence):
                task_id, timeout_seconds = member.entry.task_id or "", member.entry.gap_timeout_seconds
                task = self.tasks.setdefault(task_id, TaskSequence())
                member.note = f"waited {timeout_seconds:g} s for sequence {task.next_expected}; continuing without it"
                task.next_expected = sequence + 1
                self._advance_sequence(task_id, task)
