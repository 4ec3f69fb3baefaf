"""The data that passes between a request, the digest that it joins, and that digest's summary.

Histories store these types. `field(name=...)` gives the stored name of a field, which must never change.
"""

from typing import Any

from msgspec import Struct, field

from .delivery import Envelope
from .ids import RESERVED_PREFIX
from .plan import DeliveryTarget, Ownership, Submission

SUMMARY_PREFIX = f"{RESERVED_PREFIX}summary:"


class DigestItem(Struct):
    """A delivery that waits in a digest."""

    delivery_id: str
    envelope: Envelope
    target: DeliveryTarget = field(name="hop")
    payload: dict[str, Any]


class DigestState(Struct):
    """The input of the digest workflow and of the summary workflow."""

    items: list[DigestItem] = []
    due_at: float | None = field(name="due", default=None)
    # The latest deliveries that went into a summary. A repeated join signal for one of them is ignored.
    removed_delivery_ids: list[str] = field(name="gone", default=[])


class SummarySubmission(Struct):
    """The input, memo and search attributes with which to start a summary's request workflow."""

    submission: Submission
    owner: Ownership
    search_attributes: dict[str, list[str]] = field(name="index")


class DigestResult(Struct):
    """Tells a request whether the summary that contains its delivery was delivered."""

    delivery_id: str
    delivered: bool
    detail: str
