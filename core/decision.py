"""A person's decision, as it is submitted and as a worker verifies it."""

from typing import Any

from msgspec import Struct, field
from pydantic import Field, root_validator

from .fields import Identifier, StrictModel, StringList
from .request import MAX_RECIPIENTS
from .security.tokens import DecisionClaims
from .status import Action


class DecisionRequest(StrictModel):
    """A decision on a request. `channel` and `to` correct the destination of a replay."""

    action: Action
    comment: str = Field("", max_length=1000)
    answer: str | None = Field(None, max_length=8000)
    channel: Identifier | None = None
    to: StringList | None = None

    @root_validator(skip_on_failure=True)
    def _validate_fields_for_action(cls, values: dict[str, Any]) -> dict[str, Any]:
        if (values["channel"] or values["to"]) and values["action"] is not Action.REPLAY:
            raise ValueError("channel and to apply only to the action 'replay'; omit them")
        if len(to := values["to"] or []) > MAX_RECIPIENTS or sum(map(len, to)) > 8000:
            raise ValueError(f"to: the limit is {MAX_RECIPIENTS} recipients and 8000 characters")
        if (values["action"] is Action.ANSWER) != bool((values["answer"] or "").strip()):
            raise ValueError("answer: applies only to the action 'answer', which requires a non-empty one")
        return values


class DecisionVerification(Struct):
    """The result of `verify_decision`. `claims` is None if the token is invalid."""

    claims: DecisionClaims | None = field(name="verdict", default=None)
    is_from_operator: bool = field(name="by_operator", default=False)
    replay_quorum: int = field(name="operators_needed", default=2)  # how many operators must agree to a replay
