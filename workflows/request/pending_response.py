"""The response that a step waits for, and the rules that settle it. Only a named approver can approve."""

from dataclasses import dataclass
from typing import Any

from ...core.plan import ResponseSpec
from ...core.security.tokens import DecisionClaims
from ...core.status import RESPONSE_ACTIONS_BY_TYPE, Action, Status
from ...core.threads import EventRecord
from ...core.views import Decision, Question, Vote, format_timestamp
from .context import RequestContext
from .interventions import build_vote

_OUTCOMES_BY_ACTION = {Action.APPROVE.value: Status.APPROVED, Action.REJECT.value: Status.REJECTED}


@dataclass(eq=False)
class PendingResponse:
    """The response that `spec` describes, to the payload at `payload_path` in the step `step_number`."""

    context: RequestContext
    spec: ResponseSpec
    step_number: int
    payload_path: str

    def __post_init__(self) -> None:
        self.round = self.context.create_round_id()
        self.approvers: list[str] = []  # the named people asked so far; empty if any recipient may respond
        self.votes: list[Vote] = []
        self.deadline: float | None = None
        self.outcome: Status | None = None
        self.answer: Any = None
        self.decision: Decision | None = None
        self.settled_by: str | None = None  # the ID of the event that contains the answer

    def is_closed(self) -> bool:
        """Return whether it is settled, or the request is stopping."""
        return bool(self.outcome or self.context.stop_cause)

    def has_voted(self, person: str | None) -> bool:
        """Return whether a vote of `person` has been counted."""
        return any(vote.by == person for vote in self.votes)

    def settle(self, outcome: Status, detail: str, answer: Any = None) -> None:
        """Set `outcome` and `answer`, with `detail` in the timeline. The first outcome is final."""
        if self.outcome is None:
            self.outcome, self.answer = outcome, answer
            self.context.timeline.add(outcome, detail, step=self.step_number if self.context.plan.saga else None)

    def apply_decision(self, claims: DecisionClaims) -> str | None:
        """Count the vote in `claims`. Return why it was rejected, or None."""
        spec, person = self.spec, claims.person or "the recipient"
        if self.is_closed():
            return "the outcome is already final"
        if claims.action not in RESPONSE_ACTIONS_BY_TYPE[spec.type]:
            return f"{claims.action} does not apply to this {spec.type}"
        if (self.approvers or spec.type == "approval") and claims.person not in self.approvers:
            return f"{person} was not asked"
        if self.has_voted(person):
            return f"{person} has already voted"
        if self.deadline and claims.at > self.deadline:
            return "it came too late"
        if claims.action == Action.ANSWER and not self._is_valid_answer(claims.answer):
            return "it is none of the choices"
        self.votes.append(vote := build_vote(claims))
        vote.by = person
        self.context.timeline.add("vote", f"{person}: {vote.action}" + (f" ({vote.comment})" if vote.comment else ""))
        if claims.action != Action.APPROVE or len(self.votes) >= spec.quorum:
            self.decision = Decision(vote.action, person, vote.at, vote.comment, self.votes)
            self.settle(_OUTCOMES_BY_ACTION.get(claims.action, Status.ANSWERED), f"by {person}", claims.answer)
        return None

    def handle_callback(self, record: EventRecord) -> None:
        """Settle with the system's callback or the person's reply in `record`, if it fits. Neither can approve."""
        event, expected_type = record.event, self.spec.type
        if self.outcome or expected_type == "approval":
            return
        may_respond = not self.approvers or record.person in self.approvers
        if event.type == "callback" and not (self.approvers and expected_type == "answer"):
            outcome = Status.REJECTED if event.verdict == Status.REJECTED else Status.ANSWERED
            self.settle(outcome, f"callback on {event.channel}", event.data)
        elif event.type == "reply" and expected_type != "callback" and may_respond:
            text = str(event.data.get("text", "")).strip() if isinstance(event.data, dict) else ""
            answer = next((choice for choice in self.spec.choices if choice.casefold() == text.casefold()), text)
            if expected_type == "ack" or self._is_valid_answer(answer):
                self.settle(Status.ANSWERED, f"reply on {event.channel}", answer)
        if self.outcome:
            self.settled_by = event.event_id

    def build_view(self) -> Question:
        """Return the question as callers see it."""
        return Question(
            self.round,
            self.spec.type,
            self.step_number,
            self.payload_path,
            open=not self.is_closed(),
            outcome=self.outcome,
            approvers=self.approvers,
            quorum=self.spec.quorum,
            choices=self.spec.choices,
            votes=self.votes,
            expires_at=format_timestamp(self.deadline) if self.deadline else None,
        )

    def _is_valid_answer(self, text: str | None) -> bool:
        return text in self.spec.choices if self.spec.choices else bool(text)
