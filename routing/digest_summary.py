"""Builds the one request that replaces the items of a digest."""

from typing import Any

from ..core.delivery import Delivery
from ..core.digests import SUMMARY_PREFIX, DigestItem
from ..core.ids import compute_hash
from ..core.request import Request
from ..text.message import MessageFault, read_message


def _render_item_text(item: DigestItem) -> str:
    try:
        message = read_message(Delivery(item.delivery_id, item.envelope, item.payload))
    except MessageFault:
        message = read_message(Delivery(item.delivery_id, item.envelope, item.payload | {"format": "text"}))
    return f"{message.title}\n{message.plain()}" if message.title and message.shows_title else message.plain()


def build_summary_request(items: list[DigestItem], workflow_id: str) -> Request:
    """Return the request that summarizes `items`. Its key derives from the summary's `workflow_id`."""
    target, agent_id = items[0].target, items[0].envelope.agent_id
    payload: dict[str, Any]
    if not target.for_people:
        payload = {"items": [{"envelope_id": item.envelope.envelope_id, "payload": item.payload} for item in items]}
    elif len(items) == 1:
        payload = items[0].payload
    else:
        # Plain text, so that one item's markup cannot hide or restyle the next.
        text = "\n\n".join(f"{number}. {_render_item_text(item)}" for number, item in enumerate(items, 1))
        payload = {"title": f"{len(items)} messages from {agent_id}", "text": text, "format": "text"}

    def get_common_value(field_name: str) -> Any:
        values = {getattr(item.envelope, field_name) for item in items}
        return values.pop() if len(values) == 1 else None

    return Request(
        envelope_id=SUMMARY_PREFIX + compute_hash(workflow_id),
        agent_id=agent_id,
        thread_id=get_common_value("thread_id"),
        intent=get_common_value("intent"),
        ordered=False,
        priority=min(item.envelope.priority for item in items),
        channel=target.channel,
        target_user=target.user,
        to=[] if target.user else target.to,
        payload=payload,
    )
