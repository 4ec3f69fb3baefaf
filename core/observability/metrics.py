"""The metrics. Label values are configured names or constants, so their cardinality is bounded."""

from collections import defaultdict
from collections.abc import Iterable

from opentelemetry.metrics import CallbackOptions, Observation, get_meter

_meter = get_meter("agent_reach")

# This process's increments since `StatsStore.flush_counts`, by counter name and label values.
unflushed_counts: defaultdict[str, float] = defaultdict(float)


class Counter:
    """An OpenTelemetry counter whose increments are also collected for the console's plots."""

    def __init__(self, name: str, description: str) -> None:
        self._name = name
        self._counter = _meter.create_counter(f"reach_{name}", description=description)

    def add(self, amount: float = 1, **labels: str) -> None:
        """Add `amount` to the series with `labels`."""
        self._counter.add(amount, labels)
        unflushed_counts[" ".join((self._name, *labels.values()))] += amount


class Gauge:
    """A gauge with one label. Assign its readings, by label value, to `values`."""

    def __init__(self, name: str, label_name: str, description: str) -> None:
        self._label_name = label_name
        self.values: dict[str, float] = {}
        _meter.create_observable_gauge(f"reach_{name}", [self._observe_values], description=description)

    def _observe_values(self, options: CallbackOptions) -> Iterable[Observation]:
        return [Observation(value, {self._label_name: name}) for name, value in self.values.items()]


SUBMITS = Counter("submits", "Submits, by outcome: accepted, deduplicated or key_reused")
ACCEPTED = Counter("accepted", "Requests that a worker has started, from any source, by form")
ATTEMPTS = Counter("attempts", "Attempts, by channel and outcome")
ATTEMPT_TIME = Counter("attempt_time", "Seconds spent in attempts, by channel")
RETRIES = Counter("retries", "Attempts after a failed one, by channel")
THROTTLES = Counter("throttles", "Deferred sends, by channel and cause: the provider's 429 or the wait queue")
COMPENSATIONS = Counter("compensations", "Compensated steps, by channel")
CALLBACKS = Counter("callbacks", "Callbacks stored, by channel")
PUSHES = Counter("pushes", "Attempts to push an event to an agent, by outcome")
FAULTS = Counter("faults", "Internal failures, by kind: redis_down or payload_key_missing")

ATTEMPT_SECONDS = _meter.create_histogram("reach_attempt_seconds", description="The duration of an attempt, by channel")
LEDGER_SECONDS = _meter.create_histogram(
    "reach_ledger_seconds", description="The duration of a call to the send ledger"
)

OPEN_REQUESTS = Gauge("open_requests", "status", "Requests that have not closed, by status")
CHANNEL_HEALTH = Gauge("channel_health", "channel", "A channel's health score, from 0 to 1")
