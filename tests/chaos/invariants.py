"""Checks the delivery guarantees: no lost message or decision, no duplicate, ordered threads and atomic sagas."""

from collections import Counter, defaultdict

from chaos.load_generator import SAGA_STEP_COUNT


def find_violations(observations):
    """Yield "category: details" for each violation in `observations`."""
    effects_by_key, email_counts = defaultdict(list), Counter(observations.email_keys)
    for key, payload in observations.effects:
        effects_by_key[key].append(payload)
    for key, request_type in observations.request_types.items():
        status, effects = observations.statuses.get(key), effects_by_key[key]
        if request_type == "saga":
            yield from _find_saga_violations(key, status, effects)
        elif request_type in ("mail", "resubmitted", "approval"):
            yield from _find_email_violations(key, status, email_counts[key], observations)
        elif status != "delivered" or not effects:
            yield f"lost message: {key} has status={status} and {len(effects)} effects"
        elif len(effects) > 1:
            yield f"duplicate effect: {key}"
    for thread_keys in observations.keys_by_thread.values():
        arrived_keys = [key for key, _ in observations.effects if key in thread_keys]
        if arrived_keys != [key for key in thread_keys if key in arrived_keys]:
            yield f"out of order: {arrived_keys}"


def _find_email_violations(key, status, email_count, observations):
    # A P0 may be repeated once after an unknown outcome.
    if email_count > (2 if key in observations.p0_keys else 1):
        yield f"duplicate email: {key} arrived {email_count} times"
    if key in observations.decisions:
        if status != observations.decisions[key]:
            yield f"lost decision: {key} has status={status}, expected {observations.decisions[key]}"
    elif status != "unknown" and (status != "delivered" or not email_count):
        yield f"lost message: {key} has status={status} and arrived {email_count} times"


def _find_saga_violations(key, status, effects):
    applied_steps = [effect["step"] for effect in effects if "step" in effect]
    compensated_steps = [effect["undo"] for effect in effects if "undo" in effect]
    if applied_steps != list(range(len(applied_steps))):
        yield f"duplicate or out-of-order saga step: {key} has effects={effects}"
    is_completed = status == "delivered" and len(applied_steps) == SAGA_STEP_COUNT and not compensated_steps
    is_compensated = status == "compensated" and compensated_steps == applied_steps[::-1]
    if not (is_completed or is_compensated or status in ("dead", "unknown")):
        yield f"incomplete saga: {key} has status={status} and effects={effects}"
