"""The overview page (rates, open requests, and the health of channels and servers), and the audit page."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import Response

from ...core.errors import NotFound, Unavailable
from ...core.status import OPERATOR_ACTIONS_BY_STATUS, Status
from ...core.views import format_timestamp
from ...services.container import Container
from ...services.health_checks import run_health_checks
from ...services.telemetry import OPEN_STATUSES
from ...stores.redis.stats import MinuteCounts, StatsStore
from ...stores.temporal.namespace import count_workflows
from .page_context import PageContextDependency, create_page_router
from .request_pages import build_open_requests_query

router = create_page_router()

MINUTES_BY_SPAN = {"1h": 60, "6h": 360, "24h": 1440}
BAR_COUNT = 60
STATUSES_BY_TILE = {
    "escalated": [*OPERATOR_ACTIONS_BY_STATUS],
    "waiting": [Status.WAITING],
    "backlog": [status for status in OPEN_STATUSES if status not in (*OPERATOR_ACTIONS_BY_STATUS, Status.WAITING)],
}
Aggregate = Callable[[MinuteCounts], float]


def _create_sum(name: str, *labels: str) -> Aggregate:
    return lambda bucket: bucket.sum_counts(name, *labels)


def _count_unsent_attempts(bucket: MinuteCounts) -> float:
    return bucket.sum_counts("attempts") - bucket.sum_counts("attempts", "sent")


def _compute_mean_latency_ms(bucket: MinuteCounts) -> float:
    return 1000 * bucket.sum_counts("attempt_time") / (bucket.sum_counts("attempts") or 1)


# The stacked series of each plot, by its title: (label, CSS class, aggregate).
SERIES_BY_PLOT: dict[str, list[tuple[str, str, Aggregate]]] = {
    "Requests": [
        ("accepted", "waiting", _create_sum("accepted")),
        ("duplicates", "plain", _create_sum("submits", "deduplicated")),
    ],
    "Attempts": [
        ("sent", "good", _create_sum("attempts", "sent")),
        ("not sent, or unknown", "bad", _count_unsent_attempts),
    ],
    "Failure handling": [
        ("retries", "busy", _create_sum("retries")),
        ("throttles", "plain", _create_sum("throttles")),
        ("compensations", "bad", _create_sum("compensations")),
    ],
    "Attempt latency": [("mean, ms", "waiting", _compute_mean_latency_ms)],
}


@dataclass
class Plot:
    """A stacked bar chart, as `overview.html` draws it."""

    title: str
    legend: list[tuple[str, str, float]]  # the label, the CSS class, and the value for the whole span
    bars: list[tuple[str, list[float]]]  # the start time, and a value for each series
    axis_max: float


def _merge_buckets(buckets: list[MinuteCounts]) -> MinuteCounts:
    return MinuteCounts(buckets[0].start, dict(sum((Counter(bucket.counts) for bucket in buckets), Counter[str]())))


def _build_plot(title: str, buckets: list[MinuteCounts], totals: MinuteCounts) -> Plot:
    series = SERIES_BY_PLOT[title]
    bars = [(format_timestamp(b.start)[11:16], [aggregate(b) for *_, aggregate in series]) for b in buckets]
    max_height = max(2, *(sum(values) for _, values in bars))
    axis_step = 2 * 10 ** math.floor(math.log10(max_height / 2))
    legend = [(label, css_class, aggregate(totals)) for label, css_class, aggregate in series]
    return Plot(title, legend, bars, math.ceil(max_height / axis_step) * axis_step)


async def _load_rates(stats: StatsStore, span_minutes: int) -> dict[str, Any]:
    try:
        minutes, bucket_size = await stats.get_series(span_minutes), span_minutes // BAR_COUNT
    except Unavailable:
        return {"plots": [], "totals": None}
    buckets = [_merge_buckets(minutes[start : start + bucket_size]) for start in range(0, span_minutes, bucket_size)]
    totals = _merge_buckets(buckets)
    return {"plots": [_build_plot(title, buckets, totals) for title in SERIES_BY_PLOT], "totals": totals}


async def _load_workload(container: Container) -> dict[str, Any]:
    try:
        queries = {tile: build_open_requests_query(statuses) for tile, statuses in STATUSES_BY_TILE.items()}
        open_counts = {tile: await count_workflows(container.client, query) for tile, query in queries.items()}
        return {"open_counts": open_counts, "agents": await container.admin.list_agents()}
    except Unavailable:
        return {"open_counts": None, "agents": []}


@router.get("")
async def show_overview(context: PageContextDependency, span: str = "1h") -> Response:
    """Render the overview for the last `span`. Sections whose store is unavailable are omitted."""
    container, span = context.container, span if span in MINUTES_BY_SPAN else "1h"
    rates, workload, checks = await asyncio.gather(
        _load_rates(StatsStore(container.redis), MINUTES_BY_SPAN[span]),
        _load_workload(container),
        run_health_checks(container.client, container.config.temporal.task_queue, container.redis),
    )
    variables = rates | workload | {"checks": checks, "channels": container.admin.list_channels()}
    return context.render_page("overview", span=span, spans=MINUTES_BY_SPAN, **variables)


@router.post("/agents/{name:text}/{action}")
async def pause_or_resume_agent(name: str, action: str, context: PageContextDependency) -> Response:
    """Apply `action`, which is `pause` or `resume`, to the agent `name`, and redirect to the overview."""
    admin = context.container.admin
    if not (apply_action := {"pause": admin.pause_agent, "resume": admin.resume_agent}.get(action)):
        raise NotFound("an agent can be paused or resumed")
    await apply_action(context.person, name)
    return context.redirect_to()


@router.get("/audit")
async def show_audit_log(context: PageContextDependency, cursor: str = "") -> Response:
    """Render the audit entries from `cursor` on that match the query's `who`, `action` and `target`."""
    filters = {name: context.query.get(name, "").strip() for name in ("who", "action", "target")}
    page = await context.container.audit.list_entries(**filters, limit=50, cursor=cursor)
    return context.render_page("audit", page=page, filters=filters)
