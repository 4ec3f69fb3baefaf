"""The statuses of a request, and the actions that people can take in each."""

from enum import StrEnum


class Status(StrEnum):
    """The status of a request."""

    PENDING = "pending"
    HELD = "held"
    ROUTING = "routing"
    SENDING = "sending"
    FAILED = "failed"
    RETRYING = "retrying"
    DELIVERED = "delivered"
    WAITING = "waiting"
    ANSWERED = "answered"
    APPROVED = "approved"
    REJECTED = "rejected"
    EXPIRED = "expired"
    COMPENSATING = "compensating"
    COMPENSATED = "compensated"
    CANCELLED = "cancelled"
    DROPPED = "dropped"
    DEAD = "dead"
    UNKNOWN = "unknown"
    STUCK = "stuck"


class Action(StrEnum):
    """A person's response to a question, or an operator's resolution of a failure."""

    APPROVE = "approve"
    REJECT = "reject"
    ANSWER = "answer"
    ACK = "ack"
    REPLAY = "replay"
    COMPENSATE = "compensate"
    DROP = "drop"
    MARK_DELIVERED = "mark_delivered"


_COMMON_OPERATOR_ACTIONS = (Action.REPLAY, Action.COMPENSATE, Action.DROP)

# The statuses that escalate to an operator, most severe first, with the actions that each allows.
OPERATOR_ACTIONS_BY_STATUS: dict[Status, tuple[Action, ...]] = {
    Status.UNKNOWN: (*_COMMON_OPERATOR_ACTIONS, Action.MARK_DELIVERED),
    Status.DEAD: _COMMON_OPERATOR_ACTIONS,
    Status.STUCK: _COMMON_OPERATOR_ACTIONS,
}

# The actions that a person who was asked can take, by `expect.type`.
RESPONSE_ACTIONS_BY_TYPE: dict[str, tuple[Action, ...]] = {
    "approval": (Action.APPROVE, Action.REJECT),
    "answer": (Action.ANSWER,),
    "ack": (Action.ACK,),
    "callback": (),
}

# A request stays in these statuses until a response arrives or a person acts.
SETTLED_STATUSES = frozenset({Status.DELIVERED, Status.WAITING, Status.HELD, Status.DEAD, Status.UNKNOWN})
