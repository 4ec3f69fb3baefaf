"""Compares Agent-Reach with its baselines, and prints a Markdown table. See docs/performance.md."""

import asyncio
import os
import platform
import sys
import time
from dataclasses import astuple

import click
import uvloop
from comparisons import BENCHMARKS, ComparisonSuite
from harness import open_harness


async def run_benchmarks(names: list[str], scale: float, round_count: int) -> None:
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()};", end=" ")
    print(f"scale {scale:g}, median of {round_count}.\n")
    print("| Workload | Agent-Reach | Baseline | Baseline result | Ratio | Target | Met |")
    print("|---|--:|---|--:|--:|---|---|", flush=True)
    async with open_harness() as harness:
        suite = ComparisonSuite(harness, scale, round_count)
        await suite.warm_up_workers()
        for name in names:
            started_at = time.monotonic()
            async for row in BENCHMARKS[name](suite):
                *cells, is_target_met = astuple(row)
                print("|", " | ".join([*cells, {True: "yes", False: "no", None: ""}[is_target_met]]), "|", flush=True)
            if not sys.stdout.isatty():
                print(f"{name} took {time.monotonic() - started_at:.0f} s", file=sys.stderr)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplier for every input size.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Samples per median.")
def main(names: tuple[str, ...], scale: float, rounds: int) -> None:
    """Run the named benchmarks, or all benchmarks."""
    uvloop.install()
    asyncio.run(run_benchmarks([name for name in BENCHMARKS if name in (names or BENCHMARKS)], scale, rounds))


if __name__ == "__main__":
    main()
