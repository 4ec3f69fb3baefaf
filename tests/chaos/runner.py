"""One chaos run: start a stack, submit the load while injecting faults, and report the violations."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from support.helpers import run_with_temporal_client
from temporalio.api.enums.v1 import EventType
from temporalio.service import RPCError

from agent_reach.core.errors import ReachError
from chaos.environment import ChaosEnvironment
from chaos.faults import inject_faults
from chaos.invariants import find_violations
from chaos.load_generator import LoadGenerator


@dataclass
class ChaosReport:
    seed: int
    injected_faults: list
    status_counts: Counter
    violations: list
    duration_seconds: float


def run_chaos(seed, message_count, *, has_faults=True, has_ledger=True, is_ordered=True):
    """Return the `ChaosReport` of one run.

    `has_ledger=False` deletes the ledger's records before a batch item is resubmitted. `is_ordered=False` sends the
    threads' requests with `ordered=False`.
    """
    started_at = time.monotonic()
    with ChaosEnvironment(seed) as environment, ThreadPoolExecutor() as pool:
        load = LoadGenerator(environment, seed, message_count, is_ordered)
        load_future = pool.submit(load.submit_load, 20 if has_faults else 0)
        faults_future = pool.submit(lambda: inject_faults(environment, seed, load_future.done) if has_faults else [])
        while not (load_future.done() and faults_future.done()):
            load.decide_pending_approvals()
            time.sleep(0.2)
        load_future.result()
        load.send_overlapping_batches()
        if not has_ledger:
            environment.delete_ledger_records()
        load.resubmit_batch_item()
        observations, stack = load.collect_observations(), environment.stack
        violations = [_add_diagnostics(stack, observations, violation) for violation in find_violations(observations)]
        task_failures = [line for line in stack.read_logs().splitlines() if _is_workflow_task_failure(line)]
        violations += [f"workflow task failure: {line[:900]}" for line in task_failures[:5]]
        status_counts = Counter(map(str, observations.statuses.values()))
        return ChaosReport(seed, faults_future.result(), status_counts, violations, time.monotonic() - started_at)


def _add_diagnostics(stack, observations, violation):
    """Append the end of the request's timeline and history to `violation`, because the run deletes its stack."""
    key = next((token for token in violation.split() if token in observations.request_types), None)

    async def fetch_last_event_types(client):
        history = await client.get_workflow_handle(key).fetch_history()
        return [EventType.Name(event.event_type).removeprefix("EVENT_TYPE_") for event in history.events[-12:]]

    with suppress(ReachError, RPCError):
        if key:
            view = stack.client().status(key)
            violation += f"\n  {view.reason}; {[(entry.event, entry.detail) for entry in view.timeline[-8:]]}"
            violation += f"\n  {run_with_temporal_client(stack, fetch_last_event_types)}"
    return violation


def _is_workflow_task_failure(log_line):
    return "Failed activation" in log_line or "ondetermin" in log_line  # "Nondeterminism" or "nondeterministic"
