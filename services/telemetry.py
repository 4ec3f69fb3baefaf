"""Sets up the metrics and traces of a worker or a gateway, and collects the metrics that need polling."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import count

from opentelemetry import metrics, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import ExplicitBucketHistogramAggregation, View
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import REGISTRY, CollectorRegistry, Metric
from temporalio.client import Client

from ..core import search_attributes
from ..core.errors import ConfigError, ReachError
from ..core.observability.metrics import FAULTS, OPEN_REQUESTS
from ..core.status import Status
from ..stores.redis.connection import RedisConnection
from ..stores.redis.stats import StatsStore
from ..stores.temporal.namespace import count_workflows

FLUSH_INTERVAL_SECONDS, COUNT_INTERVAL_SECONDS = 2, 14
VISIBILITY_INTERVAL_SECONDS = 0.25  # by default, Temporal allows a namespace 10 visibility calls per second
BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
OPEN_STATUSES = (
    *(Status.PENDING, Status.HELD, Status.RETRYING, Status.WAITING, Status.COMPENSATING),
    *(Status.DEAD, Status.UNKNOWN, Status.STUCK),
)


class _HistogramRetainingRegistry(CollectorRegistry):
    """Repeats a histogram series' last value, which OpenTelemetry 1.18 omits until it has a new measurement."""

    _histograms: dict[str, Metric] = {}

    def collect(self) -> Iterator[Metric]:
        for family in REGISTRY.collect():
            if family.type == "histogram":
                samples = (*self._histograms.get(family.name, family).samples, *family.samples)
                family.samples = [*{(sample.name, *sample.labels.items()): sample for sample in samples}.values()]
                self._histograms[family.name] = family
            else:
                yield family
        yield from [*self._histograms.values()]


# What `/metrics` serves.
PROMETHEUS_REGISTRY = _HistogramRetainingRegistry()


def _is_export_enabled(signal: str) -> bool:
    """Return whether the standard variables enable OTLP export of `signal`, which is TRACES or METRICS."""
    endpoint = os.getenv(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not endpoint or os.getenv(f"OTEL_{signal}_EXPORTER") == "none" or os.getenv("OTEL_SDK_DISABLED") == "true":
        return False
    protocol = os.getenv(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in (None, "", "http/protobuf"):
        raise ConfigError("OTEL_EXPORTER_OTLP_PROTOCOL: only http/protobuf is supported; use the port 4318")
    return True


def setup_telemetry(role: str) -> None:
    """Install the global providers for a process of `role`. Call it once; they flush at exit. Raises `ConfigError`."""
    name = os.getenv("OTEL_SERVICE_NAME") or f"agent-reach-{role}"
    resource = Resource.create({SERVICE_NAME: name, "service.instance.id": f"{os.uname()[1]}:{os.getpid()}"})
    readers: list[MetricReader] = [PrometheusMetricReader()]
    if _is_export_enabled("METRICS"):
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

        readers.append(PeriodicExportingMetricReader(OTLPMetricExporter()))
    histogram_view = View(instrument_type=Histogram, aggregation=ExplicitBucketHistogramAggregation(BUCKETS_SECONDS))
    metrics.set_meter_provider(MeterProvider(readers, resource, views=[histogram_view]))
    for kind in ("redis_down", "payload_key_missing"):
        FAULTS.add(0, kind=kind)  # an alert on an increase needs the series to exist at zero
    if _is_export_enabled("TRACES"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        provider = TracerProvider(resource=resource)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)


async def _count_open_requests(client: Client) -> dict[str, float]:
    counts: dict[str, float] = {}
    for status in OPEN_STATUSES:
        query = f"ExecutionStatus = 'Running' AND {search_attributes.STATUS} = '{status}'"
        counts[status.value] = await count_workflows(client, query)
        await asyncio.sleep(VISIBILITY_INTERVAL_SECONDS)
    return counts


async def _collect_metrics(client: Client, redis: RedisConnection) -> None:
    for elapsed_seconds in count(0, FLUSH_INTERVAL_SECONDS):
        try:
            await StatsStore(redis).flush_counts()
        except ReachError:
            FAULTS.add(kind="redis_down")
        if elapsed_seconds % COUNT_INTERVAL_SECONDS == 0:
            try:
                OPEN_REQUESTS.values = await _count_open_requests(client)
            except ReachError:
                OPEN_REQUESTS.values = {}
        await asyncio.sleep(FLUSH_INTERVAL_SECONDS)


@asynccontextmanager
async def run_metrics_collector(client: Client, redis: RedisConnection) -> AsyncIterator[None]:
    """During the block, regularly flush this process's counts to `redis`, and count the open requests."""
    task = asyncio.create_task(_collect_metrics(client, redis))
    try:
        yield
    finally:
        task.cancel()
