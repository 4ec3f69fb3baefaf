"""`agent-reach verify`."""

import json
from typing import Any

import click

from ..core.signing import decode_secret
from ..core.validation import parse_json, parse_web_url
from .exit_codes import EXIT_REFUSED
from .options import DURATION, ParsedType, json_option


def _validate_secret(text: str) -> str:
    decode_secret(text)
    return text


def _parse_payload(text: str) -> dict[str, Any]:
    if not isinstance(payload := parse_json(text.encode(), "the value"), dict):
        raise ValueError('must be a JSON object, such as {"amount": 1}')
    return payload


_URL, _SECRET = ParsedType("url", parse_web_url), ParsedType("secret", _validate_secret)
_PAYLOAD = ParsedType("json", _parse_payload)


@click.command("verify")
@click.argument("url", type=_URL)
@click.option(
    "--secret",
    "secrets",
    type=_SECRET,
    multiple=True,
    required=True,
    envvar="REACH_WEBHOOK_SECRET",
    show_envvar=True,
    help="The receiver's whsec_ secret. Pass it twice during a rotation.",
)
@click.option("--retired-secret", type=_SECRET, help="A secret that must be rejected.  [default: a random one]")
@click.option("--payload", type=_PAYLOAD, help="A payload that the receiver accepts any number of times.")
@click.option("--undo-payload", type=_PAYLOAD, help="The payload of its compensation.  [default: the same]")
@click.option("--no-compensation", is_flag=True, help="Skip the compensation check, for a receiver outside sagas.")
@click.option("--effects-url", type=_URL, help="A GET returns the number of effects that have not been undone.")
@click.option(
    "--delay",
    "delays",
    type=DURATION,
    multiple=True,
    default=["1s"],
    show_default=True,
    help="Repeat a delivery this long after the first. Repeatable, as in 10s, 10m and 24h.",
)
@click.option("--timeout", type=DURATION, default="15s", show_default=True, help="The timeout of each HTTP request.")
@json_option
def verify_receiver(no_compensation: bool, delays: tuple[float, ...], as_json: bool, **options: Any) -> None:
    """Test the receiver at URL against the webhook contract. It receives real messages: use a test instance."""
    from ..starter.contract import Receiver, verify

    settings = {name: value for name, value in options.items() if value is not None}
    results = []
    for result in verify(Receiver(compensates=not no_compensation, **settings), delays):
        results.append(result)
        if not as_json:
            label = click.style("pass", fg="green") if result.passed else click.style("FAIL", fg="red")
            click.echo(f"{label}  {result.check:<36}{result.detail}".rstrip())
    passed_count = sum(result.passed for result in results)
    report = {"passed": passed_count == len(results), "checks": list(map(vars, results))}
    click.echo(json.dumps(report) if as_json else f"\n{passed_count} of {len(results)} checks passed")
    if not report["passed"]:
        raise SystemExit(EXIT_REFUSED)
