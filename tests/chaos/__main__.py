import logging

import click
from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig

from chaos.runner import run_chaos


@click.command()
@click.option("--seed", "seeds", type=int, multiple=True, default=[1], help="Random seed. Repeat it for more runs.")
@click.option("--messages", "message_count", type=click.IntRange(1, 50_000), default=5000, show_default=True)
def main(seeds, message_count):
    """Send a mixed load while injecting faults, and check the delivery guarantees. Exit with 1 on a violation."""
    # The faults cause hundreds of warnings, which would make the table unreadable.
    logging.disable(logging.WARNING)
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=LoggingConfig("ERROR"))))
    print("| Seed | Faults | Statuses | Violations | Seconds |\n|---|---|---|---|---|")
    has_failed = False
    for seed in seeds:
        report = run_chaos(seed, message_count)
        statuses = ", ".join(f"{count} {status}" for status, count in report.status_counts.most_common())
        cells = seed, len(report.injected_faults), statuses, len(report.violations), round(report.duration_seconds)
        click.echo(f"| {' | '.join(map(str, cells))} |")
        for violation in report.violations[:20]:
            click.echo(violation, err=True)
        has_failed |= bool(report.violations)
    raise SystemExit(has_failed)


main()
