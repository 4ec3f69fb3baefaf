"""Compensates steps in reverse order: with their `compensate` message, or else with the provider's recall."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, replace

from msgspec import structs

from ...core.delivery import Kind, Outcome
from ...core.plan import RecipientPlan
from ...core.status import Status
from ...core.validation import HOUR_SECONDS
from .context import RequestContext
from .delivery_state import DeliveryState, MessageContent, build_content
from .fallback_chain import FallbackChain, FallbackOptions
from .interventions import InterventionManager
from .step import StepRun
from .step_results import StepResults

NOT_UNDONE = "not_undone"
# A recall is idempotent, so one with an unknown outcome is repeated as if the channel deduplicated it.
RECALL_DEDUP_WINDOW_SECONDS = 72 * HOUR_SECONDS


@dataclass(eq=False)
class Compensator:
    """Runs the compensations of one request. It is the `ChainOwner` of their `chains`."""

    context: RequestContext
    interventions: InterventionManager
    results: StepResults

    def __post_init__(self) -> None:
        self.chains: list[FallbackChain] = []

    async def compensate_steps(self, steps: list[StepRun]) -> None:
        """Compensate `steps`, last first. One that waits for an operator does not block the earlier steps."""
        tasks: list[asyncio.Task[None]] = []
        for step in reversed(steps):
            if (effects := _list_effects(step)) and self.context.is_dropped:
                step.compensation_status = NOT_UNDONE
            elif effects:
                messages = (
                    self._plan_messages(step, effects) if step.plan.compensation else _plan_recalls(step, effects)
                )
                chains = [
                    FallbackChain(self.context, self.interventions, self, plan, content, FallbackOptions())
                    for plan, content in messages
                ]
                self.chains += chains
                tasks.append(asyncio.create_task(self._compensate_step(step, chains, len(effects))))
                await self.context.scheduler.wait_until(lambda: tasks[-1].done() or self._is_blocked_on_operators())
        await asyncio.gather(*tasks)

    def should_stop_chain(self, chain: FallbackChain) -> bool:
        """Return whether an operator has dropped the request. Nothing else stops a compensation."""
        return self.context.is_dropped

    def needs_operator(self, chain: FallbackChain, delivery: DeliveryState) -> bool:
        """Return whether to escalate the failed `delivery`. A refused recall is final, and is only reported."""
        is_refused = delivery.last_outcome is not None and delivery.last_outcome.kind is Kind.REFUSED
        return not self.context.is_dropped and not (delivery.content.recall and is_refused)

    def is_acknowledged(self) -> bool:
        """Return False: a compensation expects no response."""
        return False

    def _is_blocked_on_operators(self) -> bool:
        open_chains = [chain for chain in self.chains if not chain.has_ended]
        return bool(open_chains) and all(chain.intervention for chain in open_chains)

    def _plan_messages(
        self, step: StepRun, effects: list[DeliveryState]
    ) -> Iterator[tuple[RecipientPlan, MessageContent]]:
        """Yield the step's compensation for each of `effects`, or only once if it names its own recipients."""
        path, follows_delivery = step.plan.compensation_payload_path, step.plan.compensation_follows_delivery
        results = self.results.select_for_payload(path, step.plan.compensation_referenced_steps)
        content = build_content(self.context, step.number, path, results)
        for delivery in effects if follows_delivery else effects[:1]:
            target = structs.replace(delivery.target, reason="compensation", start_after_seconds=None)
            for plan in [RecipientPlan("", [target])] if follows_delivery else step.plan.compensation:
                part = f"undo/{delivery.delivery_id}/{plan.delivery_id_part}"
                yield structs.replace(plan, delivery_id_part=part), replace(content, compensates=delivery.delivery_id)

    async def _compensate_step(self, step: StepRun, chains: list[FallbackChain], effect_count: int) -> None:
        step.compensation_status = Status.COMPENSATING
        await asyncio.gather(*(chain.run() for chain in chains))
        covers_every_effect = bool(step.plan.compensation) or len(chains) == effect_count
        is_compensated = covers_every_effect and all(chain.successful_delivery for chain in chains)
        step.compensation_status = Status.COMPENSATED if is_compensated else NOT_UNDONE
        cause = "its compensation failed" if chains else "it has no compensation, and cannot be recalled"
        detail = "is undone" if is_compensated else f"is not undone: {cause}"
        self.context.timeline.add("note", f"step {step.number} {detail}", step=step.number)


def _list_effects(step: StepRun) -> list[DeliveryState]:
    """Return the deliveries of `step` whose effect may remain.

    A receiver that rejected its step has applied nothing, and a question to people is undone only explicitly.
    """
    is_question = step.response is not None and step.response.spec.type in ("approval", "answer")
    is_rejected = step.was_rejected or step.outcome is Status.REJECTED
    if (is_question and not step.plan.compensation) or (not is_question and is_rejected):
        return []
    return [delivery for chain in step.chains for delivery in chain.deliveries if delivery.may_have_arrived]


def _plan_recalls(step: StepRun, effects: list[DeliveryState]) -> Iterator[tuple[RecipientPlan, MessageContent]]:
    """Yield a recall for each of `effects` that is known to have arrived on a channel that supports recall."""
    for delivery in effects:
        if (
            "recall" in delivery.target.capabilities
            and not delivery.is_outcome_unknown
            and (last := delivery.last_outcome)
        ):
            target = structs.replace(
                delivery.target,
                reason="recall",
                start_after_seconds=None,
                dedup_window_seconds=RECALL_DEDUP_WINDOW_SECONDS,
            )
            sent = last if last.kind is Kind.SENT else Outcome(Kind.SENT, progress=last.progress)
            content = replace(step.content, compensates=delivery.delivery_id, recall=sent)
            yield RecipientPlan(f"recall/{delivery.delivery_id}", [target]), content
