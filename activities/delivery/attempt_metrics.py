"""Reports an attempt to the metrics and to its span."""

from ...core.attempts import AttemptResult, Completed, SendInput
from ...core.delivery import Kind
from ...core.observability import metrics
from ...core.observability.tracing import annotate_span


def record_attempt_metrics(send_input: SendInput, result: AttemptResult) -> None:
    """Count the attempt `send_input` and annotate the current span, if its `result` has an outcome."""
    if not isinstance(result, Completed):
        return
    channel, outcome = send_input.channel, result.outcome
    label = "deduplicated" if result.deduplicated else outcome.kind.value
    annotate_span(outcome.kind not in (Kind.SENT, Kind.PART), outcome=label, code=outcome.code)
    metrics.ATTEMPTS.add(channel=channel, outcome=label)
    if result.deduplicated:
        return
    metrics.ATTEMPT_TIME.add(result.duration_seconds, channel=channel)
    metrics.ATTEMPT_SECONDS.record(result.duration_seconds, {"channel": channel})
    if send_input.is_retry:
        metrics.RETRIES.add(channel=channel)
    if outcome.kind is Kind.THROTTLED:
        metrics.THROTTLES.add(channel=channel, cause="provider")
    if outcome.kind is Kind.SENT and send_input.compensates:
        metrics.COMPENSATIONS.add(channel=channel)
