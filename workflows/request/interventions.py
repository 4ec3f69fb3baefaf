"""The parts of a request that wait for an operator, their escalation, and the operators' decisions."""

from dataclasses import dataclass

from ...core import names
from ...core.decision import DecisionVerification
from ...core.escalation import EscalationItem
from ...core.ids import SYSTEM_AGENT
from ...core.security.tokens import DecisionClaims
from ...core.status import OPERATOR_ACTIONS_BY_STATUS, Action, Status
from ...core.views import OperatorOptions, Vote, format_timestamp
from .context import RequestContext, StopCause

_STATUSES_BY_SEVERITY = [*OPERATOR_ACTIONS_BY_STATUS, Status.HELD]


@dataclass(eq=False)
class Intervention:
    """One part of a request that needs an operator's decision."""

    status: Status  # dead, unknown or stuck; or held, for a resend that waits for its second operator
    channel: str = ""
    code: str = ""
    detail: str = ""
    resolution: DecisionClaims | None = None
    is_escalated: bool = False


def build_vote(claims: DecisionClaims) -> Vote:
    """Return the decision in `claims` as callers see it."""
    return Vote(claims.person, claims.action, format_timestamp(claims.at), claims.comment)


class InterventionManager:
    """Holds the open interventions of one request. A decision is valid for one round only."""

    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._interventions: list[Intervention] = []
        self._round = ""
        self._replay_votes: list[DecisionClaims] = []
        self.was_needed = False

    @property
    def most_severe(self) -> Intervention | None:
        """The unresolved intervention that determines the request's status."""
        unresolved = [item for item in self._interventions if not item.resolution]
        return min(unresolved, key=lambda item: _STATUSES_BY_SEVERITY.index(item.status)) if unresolved else None

    @property
    def needs_escalation(self) -> bool:
        """Whether an intervention was opened since the last call of `escalate`."""
        return any(not item.is_escalated for item in self._interventions)

    def open(self, intervention: Intervention) -> None:
        """Add `intervention`, and record it in the timeline."""
        if not self._interventions or intervention.status is Status.UNKNOWN:
            # Votes that were cast before an outcome became unknown did not consider the risk of a duplicate.
            self._start_round()
        self._interventions.append(intervention)
        self.was_needed = True
        channel, code = intervention.channel or None, intervention.code or None
        self._context.timeline.add(intervention.status, intervention.detail, channel=channel, code=code)

    def close(self, intervention: Intervention | None) -> None:
        """Remove `intervention`, if it is open."""
        self._interventions = [item for item in self._interventions if item is not intervention]

    async def escalate(self) -> None:
        """Notify the agent and the operators of each new intervention status. A failed notice is not escalated."""
        new_by_status = {item.status: item for item in self._interventions if not item.is_escalated}
        for item in self._interventions:
            item.is_escalated = True
        envelope = self._context.plan.envelope
        for status, item in new_by_status.items():
            if status in OPERATOR_ACTIONS_BY_STATUS and envelope.agent_id != SYSTEM_AGENT:
                await self._context.thread.publish_event(status, {"channel": item.channel, "reason": item.detail})
                escalation = EscalationItem(envelope.envelope_id, envelope.agent_id, status, item.channel, item.code)
                await self._context.scheduler.execute_local_activity(names.ESCALATE, escalation, bool)

    def build_options(self) -> OperatorOptions | None:
        """Return what an operator can do now, or None if nothing waits for one."""
        if not (intervention := self.most_severe):
            return None
        actions = OPERATOR_ACTIONS_BY_STATUS.get(intervention.status, (Action.REPLAY, Action.DROP))
        if self._context.is_compensating:
            actions = tuple(action for action in actions if action is not Action.COMPENSATE)
        options = OperatorOptions(self._round, [*actions], [build_vote(claims) for claims in self._replay_votes])
        if self._replay_votes:
            options.channel, options.to = self._replay_votes[0].channel, self._replay_votes[0].to
        return options

    def apply_decision(self, verification: DecisionVerification, claims: DecisionClaims) -> str | None:
        """Apply the operator's decision in `claims`. Return why it was rejected, or None."""
        if not verification.is_from_operator:
            return f"{claims.person} is not an operator"
        if not (options := self.build_options()) or claims.round != options.round:
            return "it is for a round that is over"
        if claims.action not in options.actions:
            return f"{claims.action} does not apply now"
        detail = f"{claims.person}: {claims.action}" + (f" ({claims.comment})" if claims.comment else "")
        if claims.action == Action.REPLAY:
            # A vote with different corrections is a new proposal, and restarts the count.
            agreeing = [vote for vote in self._replay_votes if (vote.channel, vote.to) == (claims.channel, claims.to)]
            self._replay_votes = [*(vote for vote in agreeing if vote.person != claims.person), claims]
            if len(self._replay_votes) < verification.replay_quorum:
                self._context.timeline.add("vote", f"{detail}; a second operator must agree")
                return None
        self._context.timeline.add("vote", detail)
        self._execute_decision(claims)
        return None

    def _execute_decision(self, claims: DecisionClaims) -> None:
        if claims.action == Action.DROP:
            self._context.request_stop(StopCause(Status.DROPPED, f"dropped by {claims.person}", by_operator=True))
        elif claims.action == Action.COMPENSATE:
            self._context.request_stop(StopCause(Status.COMPENSATED, f"undone by {claims.person}", by_operator=True))
        elif displayed := self.most_severe:
            # Only the status that the operator saw: replaying a dead delivery must not repeat an unknown one.
            for item in self._interventions:
                if item.status is displayed.status:
                    item.resolution = claims
        self._start_round()

    def _start_round(self) -> None:
        self._round, self._replay_votes = self._context.create_round_id(), []
