"""Applies a request's queued signals in order. A malformed signal is ignored, and never raises."""

from dataclasses import dataclass

from temporalio import workflow

from ...core import names
from ...core.decision import DecisionVerification
from ...core.serialization import parse_signal_argument
from ...core.status import RESPONSE_ACTIONS_BY_TYPE, Status
from ...core.threads import EventRecord, SendPermit
from .context import StopCause
from .plan_executor import PlanExecutor

MAX_TOKEN_LENGTH = 64_000


@dataclass
class _DecisionSignal:
    token: str


async def dispatch_signals(executor: PlanExecutor) -> None:
    """Apply every pending signal to `executor` and its context, including those that arrive meanwhile."""
    context, signals = executor.context, executor.context.signals
    while signals.pending:
        name, args = signals.pending[0]
        if name == names.DECISION:
            if rejection := await _apply_decision(executor, parse_signal_argument(args, _DecisionSignal)):
                context.timeline.add("ignored", f"a decision was ignored: {rejection}")
        elif name == names.CANCEL:
            canceller = parse_signal_argument(args, str) or "an operator"
            context.request_stop(StopCause(Status.CANCELLED, f"cancelled by {canceller}"))
        elif name == names.CALLBACK and (record := parse_signal_argument(args, EventRecord)):
            executor.handle_callback(record)
        elif name == names.REISSUE_LINKS and executor.current_step:
            executor.current_step.reissue_links()
        elif name == names.SEND_PERMIT and (permit := parse_signal_argument(args, SendPermit)):
            if permit.refusal:
                context.request_stop(StopCause(Status.DROPPED, permit.refusal))
            context.thread.accept_permit(permit)
            if permit.note:
                context.timeline.add("note", permit.note)
        elif name == names.CHANNEL_PERMIT and (delivery_id := parse_signal_argument(args, str)) is not None:
            signals.wakeup_counts[delivery_id] += 1
        # Removed last, so that a question cannot time out while its decision is being verified.
        del signals.pending[0]


async def _apply_decision(executor: PlanExecutor, signal: _DecisionSignal | None) -> str | None:
    """Verify and apply the decision in `signal`. Return why it was rejected, or None."""
    if not signal or len(signal.token) > MAX_TOKEN_LENGTH:
        return 'it is not of the form {"token": "..."}'
    scheduler = executor.context.scheduler
    verification = await scheduler.execute_local_activity(names.VERIFY_DECISION, signal.token, DecisionVerification)
    if not (claims := verification.claims):
        return "its token is not signed with a current link key"
    if claims.envelope_id != workflow.info().workflow_id:
        return "its token is for another request"
    if not any(claims.action in actions for actions in RESPONSE_ACTIONS_BY_TYPE.values()):
        return executor.interventions.apply_decision(verification, claims)
    step = executor.current_step
    if not step or step.outcome or not step.response or step.response.round != claims.round:
        return "it is for a round that is over"
    return step.response.apply_decision(claims)
