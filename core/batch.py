"""A batch: its validation, and the data that passes between its workflow and its activities.

Histories store these types. `field(name=...)` gives the stored name of a field, which must never change.
"""

import dataclasses
from collections import Counter
from functools import cached_property
from typing import Any

from msgspec import Struct, field

from .errors import DuplicateItemKey, InvalidRequest, TooLarge
from .request import Request, validate_key
from .status import Status
from .validation import MAX_BATCH_ITEMS, validate_json
from .views import RequestView

GroupKey = tuple[Status, str | None, str, bool, bool, bool]

KEY_REUSED_DETAIL = "its key is taken by another request; use a new key for new content"

_NOT_INHERITED_FIELDS = ("envelope_id", "thread_id", "sequence")
_SUCCESS_STATUSES = {Status.DELIVERED, Status.ANSWERED, Status.APPROVED, Status.REJECTED}
_CLOSED_STATUSES = {Status.EXPIRED, Status.COMPENSATED, Status.CANCELLED, Status.DROPPED, *_SUCCESS_STATUSES}
_BLOCKED_STATUSES = (Status.UNKNOWN, Status.DEAD, Status.HELD, Status.WAITING)  # most severe first


class Batch(Struct):
    """The input of the batch workflow."""

    request: dict[str, Any]  # the batch's own fields, as `Request.to_stored_dict()`
    messages: list[Any]
    threads: dict[str, list[int]] = {}  # the indexes of the ordered items, by thread ID
    traceparent: str | None = None
    format: int = 1


class BatchItems:
    """The items of `batch` by index, each as the `Request` that it would be if submitted alone."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __getitem__(self, index: int) -> Request:
        own_fields = {name: value for name, value in self.batch.messages[index].items() if value is not None}
        return Request.parse(self._inherited_fields | own_fields, InvalidRequest, f"messages.{index}")

    @cached_property
    def _inherited_fields(self) -> dict[str, Any]:
        """The batch's fields, already parsed, so that shared `steps` are not parsed again for each item."""
        fields = {name: value for name, value in self.batch.request.items() if name not in _NOT_INHERITED_FIELDS}
        parsed = Request.parse({"payload": {}, **fields, "envelope_id": "-"}, InvalidRequest)
        return {name: getattr(parsed, name) for name in fields}

    def get_key(self, index: int) -> str:
        """Return the key of the item at `index`, without parsing the item."""
        return str(self.batch.messages[index]["envelope_id"])


def can_send_without_workflow(request: Request) -> bool:
    """Return whether the fields of `request` allow sending it in bulk. Its route must allow that too."""
    return not (request.thread_id or request.expect or request.steps or request.send_at)


def parse_batch(data: dict[str, Any]) -> tuple[Request, Batch]:
    """Validate the submitted `data`, and return the batch's own fields and the batch. Identical items count once.

    Raises `InvalidRequest` for a malformed or oversized batch, and `DuplicateItemKey` if items share a key.
    """
    messages, own_fields = data["messages"], {name: value for name, value in data.items() if name != "messages"}
    if not isinstance(messages, list) or not messages:
        raise InvalidRequest('messages: must be a list such as [{"envelope_id": "a-1", "payload": {...}}]')
    if len(messages) > MAX_BATCH_ITEMS:
        raise TooLarge(f"messages: has {len(messages):,} items; the limit is {MAX_BATCH_ITEMS:,}, so split the batch")
    validate_json(data, "the batch")
    has_payload = own_fields.get("payload") is not None
    header = Request.parse(own_fields if has_payload else own_fields | {"payload": {}}, InvalidRequest)
    validate_key(header.envelope_id)
    stored = {name: value for name, value in header.to_stored_dict().items() if has_payload or name != "payload"}
    batch, items = Batch(stored, []), BatchItems(Batch(stored, messages))
    items_by_key: dict[str, Request] = {}
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            raise InvalidRequest(f"messages.{index}: expected an object of named fields")
        item = items[index]
        key = validate_key(item.envelope_id, f"messages.{index}.")
        if item.agent_id != header.agent_id:
            raise InvalidRequest(f"messages.{index}.agent_id: a batch has one agent; omit agent_id")
        if key == header.envelope_id or (key in items_by_key and items_by_key[key] != item):
            raise DuplicateItemKey(f"messages.{index}: the key {key!r} is used twice; give each item its own")
        if items_by_key.setdefault(key, item) is item:
            if item.thread_id and item.is_ordered and not item.send_at:
                batch.threads.setdefault(item.thread_id, []).append(len(batch.messages))
            batch.messages.append(message)
    return header, batch


class ItemGroup(Struct):
    """The indexes of a batch's `items` that share one state."""

    status: Status
    items: list[int]
    channel: str | None = None
    detail: str = ""
    duplicate: bool = False  # an earlier batch had sent them
    has_workflow: bool = field(name="own", default=False)  # each has a request workflow under its own key
    closed: bool = True

    @property
    def group_key(self) -> GroupKey:
        """Every field except `items`."""
        return self.status, self.channel, self.detail, self.duplicate, self.has_workflow, self.closed

    @classmethod
    def from_group_key(cls, group_key: GroupKey) -> "ItemGroup":
        """Return an empty group whose state is `group_key`."""
        return cls(group_key[0], [], *group_key[1:])


class Chunk(Struct):
    """The input of `send_chunk`: the indexes of the `items` that it reads from the batch's history and sends."""

    items: list[int]
    epoch: str = ""  # the ledger's epoch when the chunk was scheduled
    # The epoch has changed during an earlier run. A Redis that evicts keys has a new one for every run.
    has_seen_new_epoch: bool = field(name="has_met_new_epoch", default=False)
    interrupted_at: float | None = None  # the start of a run of this chunk that returned no result
    cancelled: bool = False
    saturated_channel: str | None = field(name="crowded", default=None)  # the channel that rejected its last run


class ChunkResult(Struct):
    """The result of `send_chunk`."""

    groups: list[ItemGroup] = []  # an item in none of them is still pending
    epoch: str = ""
    recovered: bool = False  # the ledger has proved that no pending item was ever attempted
    saturated_channel: str | None = field(name="crowded", default=None)  # it has too many chunks to take this one


class FollowItemsInput(Struct):
    """The input of `follow_items`: report on the workflows of these `items`, and with `cancel`, cancel them."""

    items: list[int]
    cancel: bool = False


@dataclasses.dataclass
class BatchView(RequestView):
    """The result of the batch workflow.

    Never pass it to `convert_to_type`: once msgspec 0.16 has decoded a base dataclass, it returns that for a subclass.
    """

    groups: list[ItemGroup] = dataclasses.field(default_factory=list)


def group_items(item_states: dict[int, ItemGroup]) -> list[ItemGroup]:
    """Return one group for each distinct state in `item_states`, which maps an item's index to its state."""
    groups: dict[GroupKey, ItemGroup] = {}
    for index, state in item_states.items():
        if (group_key := state.group_key) not in groups:
            groups[group_key] = ItemGroup.from_group_key(group_key)
        groups[group_key].items.append(index)
    return list(groups.values())


def aggregate_status(counts: Counter[str]) -> tuple[Status, str | None]:
    """Return a batch's status from its item `counts` by status, and a reason unless every item succeeded."""
    others = {status: count for status, count in sorted(counts.items()) if count and status not in _SUCCESS_STATUSES}
    reason = "items: " + ", ".join(f"{count:,} {status}" for status, count in others.items())
    if not others:
        return Status.DELIVERED, None
    if others.keys() - {*_CLOSED_STATUSES, *_BLOCKED_STATUSES}:
        return Status.STUCK if Status.STUCK in others else Status.SENDING, reason
    closed_status = Status.CANCELLED if others.keys() == {Status.CANCELLED} else Status.DROPPED
    return next((status for status in _BLOCKED_STATUSES if status in others), closed_status), reason
