"""How a person interacts with a chat message: a prompt's native buttons, and the callbacks for clicks and replies."""

import re
from dataclasses import dataclass
from typing import Any

from ..core.delivery import MAX_CALLBACK_BYTES, Callback, Prompt
from ..core.errors import InvalidRequest
from ..core.ids import compute_hash
from ..core.status import Action
from ..core.validation import parse_json

LABELS_BY_PROMPT_TYPE = {"approval": "Approve or reject", "answer": "Answer", "ack": "Acknowledge"}
_FIXED_BUTTONS_BY_PROMPT_TYPE = {
    "approval": {"Approve": Action.APPROVE, "Reject": Action.REJECT},
    "ack": {"Acknowledge": Action.ACK},
}
_BUTTON_VALUE = re.compile(r"(?:(approve|reject|ack):|answer:([0-9a-f]{12})):(.+)")


@dataclass(frozen=True)
class Button:
    """A native button. The provider reports its `value` when a person clicks it."""

    label: str
    value: str  # action:choice ID:round


def compute_choice_id(choice: str) -> str:
    """Return an ID for `choice` that fits any button, and does not depend on which question is open."""
    return compute_hash(choice, 12)


def build_buttons(prompt: Prompt) -> list[Button]:
    """Return the buttons of `prompt`. A question that takes free text has none."""
    if actions := _FIXED_BUTTONS_BY_PROMPT_TYPE.get(prompt.type):
        return [Button(label, f"{action}::{prompt.round}") for label, action in actions.items()]
    return [Button(choice, f"{Action.ANSWER}:{compute_choice_id(choice)}:{prompt.round}") for choice in prompt.choices]


def parse_callback_body(body: bytes) -> dict[str, Any]:
    """Parse `body` as a JSON object. Raises `InvalidRequest`."""
    data = parse_json(body, "the callback", MAX_CALLBACK_BYTES)
    if not isinstance(data, dict):
        raise InvalidRequest("the callback must be a JSON object")
    return data


def build_click_callbacks(value: str, event_id: str, user: str, reference: str) -> list[Callback]:
    """Return the click by `user` on the message `reference`, or [] if `value` is not from `build_buttons`."""
    if not ((match := _BUTTON_VALUE.fullmatch(value)) and event_id and user):
        return []
    action, data = (match[1], {}) if match[1] else (Action.ANSWER.value, {"choice": match[2]})
    return [Callback("click", event_id, action, data, reference=reference, user=user, round=match[3])]


def build_reply_callbacks(text: str, event_id: str, user: str | None, reference: str | None) -> list[Callback]:
    """Return the reply by `user`, or [] if it has no `text`, or no `reference` to a message that was sent."""
    if not (text and event_id and reference):
        return []
    return [Callback("reply", event_id, data={"text": text}, reference=reference, user=user or None)]
