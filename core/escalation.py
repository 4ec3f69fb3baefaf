"""The data of the escalation workflow, which notifies operators of requests that need a decision."""

from msgspec import Struct, field


class EscalationItem(Struct):
    """A request that is dead, unknown or stuck."""

    envelope_id: str
    agent_id: str
    status: str
    channel: str = ""
    code: str = ""


class EscalationNotice(Struct):
    """The escalations that have accumulated since the previous notice."""

    id: str = ""
    number: int = 0  # how many notices this workflow has sent before
    due_at: float = field(name="due", default=0.0)
    counts: dict[str, int] = {}  # by a label such as "dead on sms"
    examples: list[EscalationItem] = []
