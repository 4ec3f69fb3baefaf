"""The commands that need an operator's key: `agent-reach decide`, `reissue-links`, `pause`, `resume` and `audit`."""

from typing import TYPE_CHECKING, Any

import click

from ..core import names
from ..core.audit_entries import AuditPage
from ..core.status import Action
from .client_options import pass_client
from .exit_codes import EXIT_REFUSED
from .options import cursor_option, drop_empty_options, json_option, limit_option
from .output import format_audit_entry, print_json, print_lines, print_page, print_result, print_view

if TYPE_CHECKING:
    from ..starter.sync_client import Reach


@click.command("decide")
@click.argument("arguments", nargs=-1, required=True, metavar="[KEY] ACTION")
@click.option("--comment")
@click.option("--answer", help="The text, for the action `answer`.")
@click.option("--channel", help="For a replay: send on this channel instead.")
@click.option("--to", multiple=True, help="For a replay: send to this address instead.")
@click.option("--where", multiple=True, metavar="NAME=VALUE", help="A filter instead of KEY, such as status=dead.")
@click.option("--print", "print_only", is_flag=True, help="Print the signal to paste into the Temporal UI.")
@json_option
@pass_client(as_operator=True)
def submit_decision(
    reach: "Reach", arguments: tuple[str, ...], where: tuple[str, ...], print_only: bool, as_json: bool, **fields: Any
) -> None:
    """Decide on a request, or on all that match --where.

    ACTION is approve, reject, answer, ack, replay, compensate, drop or mark_delivered.
    """
    if len(arguments) != (1 if where else 2) or arguments[-1] not in set(Action) or (where and print_only):
        raise click.UsageError(f"pass KEY ACTION, or --where and ACTION; ACTION is one of: {', '.join(Action)}")
    decision = {"action": arguments[-1], **drop_empty_options(fields)}
    if where:
        return _decide_matching_requests(reach, dict(term.partition("=")[::2] for term in where), decision, as_json)
    if not print_only:
        return print_view(reach.decide(arguments[0], **decision), as_json)
    signal = reach.call("POST", "reach", arguments[0], "decision", body=decision, sign_only=True)
    click.echo(f"In the workflow {signal['envelope_id']}, send the signal `{names.DECISION}` with:", err=True)
    print_json(signal["input"])


def _decide_matching_requests(reach: "Reach", filters: dict[str, str], decision: dict[str, Any], as_json: bool) -> None:
    results, cursor = [], None
    while True:
        page = reach.call("POST", "decisions", body={"where": filters, "decision": decision, "cursor": cursor})
        results += page["results"]
        for result in [] if as_json else page["results"]:
            print_lines(f"{result['envelope_id']}: {result.get('status') or result['error']}")
        if not (cursor := page["cursor"]):
            break
    print_result({"results": results}, as_json)
    if any("error" in result for result in results):
        raise SystemExit(EXIT_REFUSED)


@click.command("reissue-links")
@json_option
@pass_client(as_operator=True)
def reissue_links(reach: "Reach", as_json: bool) -> None:
    """Resend every open question with a new link, after a link key was retired."""
    result = reach.call("POST", "links", "reissue")
    print_result(result, as_json, f"Signalled {result['requests']} open requests. Each resends its open question.")


def _create_agent_command(action: str, help_text: str) -> click.Command:
    @click.command(action, help=help_text)
    @click.argument("agent")
    @click.option("--comment")
    @json_option
    @pass_client(as_operator=True)
    def change_agent_state(reach: "Reach", agent: str, comment: str | None, as_json: bool) -> None:
        state = reach.call("POST", "agents", agent, action, comment=comment)
        print_result(state, as_json, f"{agent}: {'paused' if state['paused'] else 'running'}")

    return change_agent_state


pause_agent = _create_agent_command("pause", "Hold an agent's unsent requests.")
resume_agent = _create_agent_command("resume", "Release an agent's held requests.")


@click.command("audit")
@click.option("--who", help="A person's name.")
@click.option("--action", help="Such as approve, replay, reveal or sign_in.")
@click.option("--target", help="A request's key, or a channel.")
@limit_option
@cursor_option
@json_option
@pass_client(as_operator=True)
def list_audit_entries(reach: "Reach", as_json: bool, **options: Any) -> None:
    """List the audit log of decisions, reveals and changes, newest first."""
    from ..core.serialization import convert_to_type

    page = convert_to_type(reach.call("GET", "audit", **options), AuditPage)
    print_page(page, as_json, map(format_audit_entry, page.entries))
