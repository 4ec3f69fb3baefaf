"""Per-minute counts of all processes, for the console's plots. Prometheus has the authoritative record."""

import time
from dataclasses import dataclass

from ...core.observability.metrics import unflushed_counts
from .connection import RedisConnection, build_redis_key

RETENTION_MINUTES = 24 * 60


@dataclass
class MinuteCounts:
    """The counters' increments in the minute that begins at the Unix time `start`."""

    start: float
    # By a `Counter`'s name and label values, joined by spaces: "attempts billing sent".
    counts: dict[str, float]

    def sum_counts(self, name: str, *labels: str) -> float:
        """Return the total of the counter `name`, over the series that have all of the label values `labels`."""
        rows = ((key.split(" "), value) for key, value in self.counts.items())
        return sum(value for parts, value in rows if parts[0] == name and {*labels} <= {*parts[1:]})


@dataclass
class StatsStore:
    """Both methods raise `RedisUnavailable`."""

    redis: RedisConnection

    async def flush_counts(self) -> None:
        """Add this process's unflushed counts to the current minute. They are dropped if that fails."""
        counts, key = dict(unflushed_counts), build_redis_key("stats", str(int(time.time() // 60)))
        unflushed_counts.clear()
        if counts:
            async with self.redis.use_client() as client:
                pipeline = client.pipeline(transaction=False)
                for name, amount in counts.items():
                    pipeline.hincrbyfloat(key, name, amount)
                await pipeline.expire(key, RETENTION_MINUTES * 60).execute()

    async def get_series(self, minute_count: int) -> list[MinuteCounts]:
        """Return the last `minute_count` minutes, oldest first, up to the current one."""
        current_minute = int(time.time() // 60)
        minutes = range(current_minute - min(minute_count, RETENTION_MINUTES) + 1, current_minute + 1)
        async with self.redis.use_client() as client:
            pipeline = client.pipeline(transaction=False)
            for minute in minutes:
                pipeline.hgetall(build_redis_key("stats", str(minute)))
            stored_counts = await pipeline.execute()
        return [
            MinuteCounts(minute * 60, {name.decode(): float(value) for name, value in counts.items()})
            for minute, counts in zip(minutes, stored_counts, strict=True)
        ]
