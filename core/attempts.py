"""The inputs and results of the activities that deliver a message.

Histories store the results, and the inputs of regular activities. `field(name=...)` gives the stored name of a
field, which must never change. An activity is named here by its constant in `names`.
"""

from typing import Any, TypeVar

from msgspec import Struct, field

from .delivery import Envelope, Outcome
from .serialization import convert_to_type

S = TypeVar("S", bound=Struct)

# How much longer than its channel's timeout an attempt may take, for the rate limiter and the ledger.
ATTEMPT_OVERHEAD_SECONDS = 10.0


class PromptSpec(Struct):
    """Tells the activity to create a response link. The link itself never enters a history."""

    type: str
    round: str
    person: str | None = None  # None: whoever receives the message may respond
    choices: list[str] = []


class DeliveryRef(Struct):
    """A delivery and its destination. The input of `CHECK_HOLD` and `LEAVE_WAIT_QUEUE`."""

    delivery_id: str
    envelope: Envelope
    channel: str
    to: list[str] = []


class AdmitInput(DeliveryRef):
    """The input of `admit`: what holds, channel health and rate limits need to know about an attempt."""

    attempt_id: str = ""
    waiting_since: float = 0.0  # determines its rank in the wait queue
    is_retry: bool = False
    is_recall: bool = False
    has_fallback: bool = False
    fallback_channels: list[str] = []


class MessageSpec(DeliveryRef):
    """Everything needed to build a channel's `Delivery`. The input of `QUERY_PROVIDER`."""

    trusted_to: bool = False
    payload: dict[str, Any] | None = None  # None: read it from the request's history, at `payload_path`
    payload_path: str = field(name="source", default="payload")
    step_results: dict[str, Any] | None = field(name="results", default=None)  # those that `payload` references
    step: int = 0
    prompt: PromptSpec | None = field(name="ask", default=None)
    compensates: str | None = None  # the delivery ID that this message compensates
    last_outcome: Outcome | None = field(name="last", default=None)
    # Identifies the attempt in the ledger. A 0.1.0 worker requires it in every input, during a rolling upgrade.
    attempt_id: str = field(name="holder", default="")


class SendInput(MessageSpec):
    """The input of `send`: one attempt at one delivery. It has every field of `AdmitInput` and `LedgerQuery`."""

    attempt: int = 1
    recall: Outcome | None = None  # if set, recall the message with this outcome instead of sending
    waiting_since: float = 0.0
    is_retry: bool = False
    has_fallback: bool = False
    fallback_channels: list[str] = field(name="fallbacks", default=[])
    may_repeat: bool = False  # send even if an earlier attempt may have arrived
    not_after: float | None = None
    admitted: bool = False  # `admit` has run, so `send` does not repeat admission
    reserved: bool = False  # `admit` has recorded this attempt in the ledger
    # Set if a local activity may make the attempt, which can run twice: a time before any of its runs.
    local_since: float | None = None

    @property
    def is_recall(self) -> bool:
        """Whether the attempt recalls an earlier message."""
        return self.recall is not None

    @property
    def requires_ledger(self) -> bool:
        """Whether its reservation, or the absence of a record, may later count as proof that it never started."""
        return self.reserved or (self.local_since is not None and not self.admitted)


class LedgerQuery(Struct):
    """The input of `look_up_ledger`: an attempt that returned no result. The fields are those of `SendInput`."""

    delivery_id: str
    envelope: Envelope
    attempt_id: str
    may_repeat: bool = False
    admitted: bool = False
    local_since: float | None = None


class PromptUpdate(Struct):
    """The input of `UPDATE_PROMPT`: replace the buttons of `message` with `text`."""

    message: MessageSpec = field(name="order")
    text: str


def narrow_input(source: Struct, input_type: type[S]) -> S:
    """Return an `input_type` that takes each of its fields from the attribute of the same name in `source`."""
    return input_type(*[getattr(source, name) for name in input_type.__struct_fields__])


class Wait(Struct):
    """Why an attempt cannot start yet. The workflow tries again on a signal, or after `seconds`."""

    seconds: float = 0.0
    reason: str = ""
    is_hold: bool = field(name="held", default=False)  # deliberate, so it does not count towards `stuck`
    until: float | None = None  # when the wait ends, if that is known


class Completed(Struct):
    """The attempt has an `outcome`, from the channel or from the ledger."""

    outcome: Outcome
    duration_seconds: float = field(name="duration", default=0.0)
    deduplicated: bool = False  # the outcome comes from the ledger, and nothing was sent again
    # An earlier attempt, of which the workflow has no record, may have arrived.
    has_unknown_earlier_attempt: bool = field(name="unsure", default=False)
    is_channel_unhealthy: bool = field(name="unhealthy", default=False)  # use the fallback instead of retrying
    is_channel_down: bool = field(name="outage", default=False)  # a signal will come when the channel recovers


class Deferred(Struct):
    """Nothing was sent, because a hold or a rate limit applies."""

    wait: Wait


class Diverted(Struct):
    """Nothing was sent, because the channel is unhealthy and the delivery has a fallback."""

    unhealthy: bool = True


class NotStarted(Struct):
    """Nothing was sent, and this attempt never will send. Another attempt may follow at once."""


class Admitted(Struct):
    """Nothing prevents the attempt. `reserved` says whether the ledger has recorded it."""

    reserved: bool = False


AttemptResult = Completed | Deferred | Diverted | NotStarted
AdmissionResult = Completed | Deferred | Diverted | Admitted

# A stored result is tagged by the first of these keys that has a value.
_RESULT_TYPES_BY_KEY = {"outcome": Completed, "wait": Deferred, "unhealthy": Diverted}


def parse_result(stored: dict[str, Any], default_type: type[S]) -> Completed | Deferred | Diverted | S:
    """Convert an activity's `stored` result to its type, which is `default_type` if it has no tag key."""
    result_type: Any = next((cls for key, cls in _RESULT_TYPES_BY_KEY.items() if stored.get(key)), default_type)
    result: Completed | Deferred | Diverted | S = convert_to_type(stored, result_type)
    return result
