"""The state of a plan's execution: which step runs next, and how the request ends."""

from ...core.status import Status
from ...core.threads import EventRecord
from ...core.views import StepView, format_timestamp
from ..scheduler import is_past_deadline
from .compensation import NOT_UNDONE, Compensator
from .context import RequestContext, StopCause
from .delivery_state import DeliveryState
from .interventions import Intervention, InterventionManager
from .step import StepRun
from .step_results import StepResults


class PlanExecutor:
    """Holds the step runs of one request. `RequestWorkflow` calls the first five methods in order."""

    def __init__(self, context: RequestContext) -> None:
        self.context = context
        self.interventions = InterventionManager(context)
        self.outcome: Status | None = None
        self.reason: str | None = None
        self._results = StepResults(context, lambda: self.steps)
        self._compensator = Compensator(context, self.interventions, self._results)
        self._runs: list[StepRun] = []  # a step that operators replay has several

    async def authorize_plan(self, is_resend: bool) -> None:
        """Stop the request if routing refused it. If it `is_resend`, wait until operators have agreed."""
        plan = self.context.plan
        for note in plan.notes:
            self.context.timeline.add("note", note)
        if plan.refusal:
            self.context.request_stop(StopCause(Status.DROPPED, plan.refusal))
        elif is_resend:
            await self._wait_for_operators(Intervention(Status.HELD, detail="operators must agree to send it again"))

    async def create_next_step(self) -> StepRun | None:
        """Return a run of the first step that has not succeeded, once it is due. None if no step is to run."""
        context, plan = self.context, self.context.plan
        index = sum(step.has_succeeded for step in self._runs)
        # The first step runs even after a stop, because it must find out whether an eager attempt was sent.
        if index == len(plan.steps) or (context.stop_cause and self._runs):
            return None
        if index == plan.approval_step_count and plan.send_at and not is_past_deadline(plan.send_at):
            context.timeline.add("note", f"scheduled for {format_timestamp(plan.send_at)}")
            await context.wait_until(lambda: context.stop_cause, plan.send_at)
        await context.thread.begin_step(index)
        replay_count = sum(step.number == plan.get_step_number(index) for step in self._runs)
        results = self._results.select_for_payload(plan.steps[index].payload_path, plan.steps[index].referenced_steps)
        self._runs.append(StepRun(context, self.interventions, index, results, replay_count))
        return self._runs[-1]

    async def request_step_replay(self, step: StepRun) -> bool:
        """With `on_failure: escalate`, ask operators about the failed `step`. Return whether to run it again.

        A person's rejection is final, so that is never replayed.
        """
        context, was_rejected_by_person = self.context, step.response and step.response.decision
        is_escalated = context.plan.saga and context.plan.escalate_failure
        if context.stop_cause or not is_escalated or was_rejected_by_person or step.is_approval_step:
            return False
        await context.thread.release_channel()
        channel, detail = step.deliveries[0].target.channel, f"step {step.number}: {step.outcome}"
        return await self._wait_for_operators(Intervention(Status.DEAD, channel, step.outcome or "", detail))

    def resolve_outcome(self) -> StopCause | None:
        """After the last step, set `outcome` and `reason`; or return the cause, if compensation must come first."""
        plan, cause, step = self.context.plan, self.context.stop_cause, self.current_step
        last_outcome = step.outcome if step else Status.CANCELLED
        is_complete = step and step.has_succeeded and len(self.steps) == len(plan.steps)
        if is_complete and not any(run.was_rejected for run in self._runs) and not self._was_cancelled_in_flight():
            self.outcome = Status.DELIVERED if plan.saga else last_outcome
        elif step and step.is_approval_step and not (cause and cause.by_operator):
            self.outcome, self.reason = (cause.status, cause.reason) if cause else (last_outcome, "it was not approved")
        elif self.context.is_dropped or (not plan.saga and (not cause or cause.status is Status.EXPIRED)):
            self.outcome, self.reason = (cause.status, cause.reason) if cause else (last_outcome, None)
        else:
            return cause or StopCause(Status.COMPENSATED, f"step {self._runs[-1].number} ended {last_outcome}")
        return None

    async def compensate_steps(self, cause: StopCause) -> None:
        """Compensate every step that took effect, and set `outcome` and `reason` from `cause` and the result."""
        context = self.context
        context.is_compensating, self.reason = True, cause.reason
        await context.thread.leave()
        if context.plan.saga:
            context.timeline.add(Status.COMPENSATING, cause.reason)
        await self._compensator.compensate_steps(self._runs)
        if context.is_dropped:
            self.outcome = Status.DROPPED
        elif context.plan.saga and (cause.status is not Status.CANCELLED or self._compensator.chains):
            self.outcome = Status.COMPENSATED
        elif cause.status is Status.COMPENSATED and self.list_uncompensated_steps():
            self.outcome = Status.DROPPED
        else:
            self.outcome = cause.status

    def handle_callback(self, record: EventRecord) -> None:
        """Pass the callback or reply in `record` to the current step. A rejection of any step stops a saga."""
        if not (current := self.current_step) or self.context.is_compensating:
            return
        event = record.event
        if record.step in (None, current.number):
            current.handle_callback(record)
        if event.verdict == Status.REJECTED and self.context.plan.saga and current.outcome is None:
            if current.response and current.response.settled_by == event.event_id:
                return
            # A step that expected no response can still be rejected afterwards, while the saga runs.
            for step in reversed(self.steps):
                used_channel = any(delivery.target.channel == event.channel for delivery in step.deliveries)
                if used_channel and not step.is_approval_step and record.step in (None, step.number):
                    step.was_rejected = True
                    return self.context.request_stop(StopCause(Status.COMPENSATED, f"step {step.number} was rejected"))

    @property
    def current_step(self) -> StepRun | None:
        """The latest step run, if one has started."""
        return self._runs[-1] if self._runs else None

    @property
    def steps(self) -> list[StepRun]:
        """The latest run of each step that has started, in order."""
        return list({step.number: step for step in self._runs}.values())

    @property
    def deliveries(self) -> list[DeliveryState]:
        """Every delivery so far, followed by those of the compensations."""
        compensations = [delivery for chain in self._compensator.chains for delivery in chain.deliveries]
        return [delivery for step in self._runs for delivery in step.deliveries] + compensations

    @property
    def status(self) -> Status:
        """The status of the request while it is open."""
        if intervention := self.interventions.most_severe:
            return intervention.status
        if self.context.is_compensating:
            return Status.COMPENSATING
        step = self.current_step
        return Status.PENDING if not step or (step.is_approval_step and step.outcome) else step.status

    def build_step_views(self) -> list[StepView]:
        """Return a view of every planned step, ordered by step number."""
        plan = self.context.plan
        unstarted_status = "skipped" if self.outcome or self.context.is_compensating else Status.PENDING
        unstarted = [StepView(unstarted_status, step.name) for step in plan.steps[len(self.steps) :]]
        views = self._results.build_views() + unstarted
        return views[plan.approval_step_count :] + views[: plan.approval_step_count]

    def list_uncompensated_steps(self) -> list[int]:
        """Return the numbers of the steps whose effect remains after compensation."""
        return sorted({step.number for step in self._runs if step.compensation_status == NOT_UNDONE})

    def _was_cancelled_in_flight(self) -> bool:
        """Return whether a cancellation came during the last delivery, and that delivery can be undone."""
        cause = self.context.stop_cause
        if not cause or cause.status is not Status.CANCELLED:
            return False
        return self.context.plan.saga or all(
            "recall" in delivery.target.capabilities and not delivery.content.prompt for delivery in self.deliveries
        )

    async def _wait_for_operators(self, intervention: Intervention) -> bool:
        """Wait until `intervention` is resolved or the request stops. Return whether the request continues."""
        self.interventions.open(intervention)
        await self.context.wait_until(lambda: intervention.resolution or self.context.stop_cause)
        self.interventions.close(intervention)
        return not self.context.stop_cause
