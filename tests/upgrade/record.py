"""Records a release's histories and server data: `PYTHONPATH=tests python -P -m upgrade.record VERSION`."""

import json
import lzma
import sys
import tarfile
import tempfile

from support.helpers import (
    extract_link,
    get_receiver_calls,
    http_client,
    run_with_temporal_client,
    script_receiver_responses,
    wait_for_emails,
    wait_for_status,
    wait_until_closed,
)
from upgrade.fixture_stack import FIXTURES_DIRECTORY, TEN_YEARS, WEBHOOK_SECRET, create_fixture_stack

from agent_reach.core.delivery import Callback
from agent_reach.core.serialization import to_builtins
from agent_reach.core.threads import Event, EventRecord, ThreadUpdate, UnmatchedCallback
from agent_reach.stores.temporal.threads import ThreadStore
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.smtp import SmtpServer

EXPECT_APPROVAL = {"type": "approval", "approvers": "ada", "timeout": TEN_YEARS}
EXPECT_CALLBACK = {"type": "callback", "timeout": TEN_YEARS}
COMPENSATION = {"compensate": {"payload": {"undo": True}}}


def run_closed_scenarios(stack):
    """Run a request through each workflow code path, and wait until the requests close."""
    reach, ada, ben = stack.client(), stack.client("ada"), stack.client("ben")
    keys = [
        reach.send({"answers": [500, 429, {"reset": True}]}).envelope_id,
        reach.send({}, thread_id="gap", sequence=2).envelope_id,
        reach.send({}, expect=EXPECT_CALLBACK | {"timeout": "100ms"}).envelope_id,
        reach.send({"answers": [400]}, intent="fall").envelope_id,
        reach.send("Page", intent="page").envelope_id,
        reach.saga([{"payload": {}, **COMPENSATION}, {"payload": {}}, {"payload": {"answers": [400]}}]).envelope_id,
        *(reach.send(f"Step {n}", intent="digest").envelope_id for n in range(2)),
        *(reach.send({"answers": [{"delay": 0.2}]}, channel="narrow").envelope_id for _ in range(3)),
    ]
    reach.send_many(
        [
            {"envelope_id": f"item{index}", "payload": {}} | fields
            for index, fields in enumerate([{}, {"payload": {"answers": [500]}}, {"thread_id": "b"}])
        ]
    ).wait(30)
    # By key: the request, the status to wait for, and the operator decisions that follow.
    decision_scenarios = {
        "replayed": ({"payload": {"answers": [400]}}, "dead", [(ada, "replay"), (ben, "replay")]),
        "marked": (
            {"payload": {"answers": [{"reset": True}]}, "channel": "once"},
            "unknown",
            [(ada, "mark_delivered")],
        ),
        "dropped": ({"payload": {"answers": [500]}, "channel": "slow"}, "stuck", [(ada, "drop")]),
        "gated": ({"payload": {}, "intent": "gate"}, "waiting", [(ada, "approve")]),
        "vetoed": (
            {"payload": {}, "expect": EXPECT_APPROVAL | {"remind_every": "50ms"}},
            "waiting",
            [(ada, "reject")],
        ),
    }
    for key, (request, status, decisions) in decision_scenarios.items():
        reach.send(key=key, **request)
        wait_for_status(reach, key, status)
        for operator, action in decisions:
            operator.decide(key, action)
    for fields in ({}, {"channel": "mail"}, {"priority": "P0"}, {"payload": {"answers": [{"delay": 0.7}]}}):
        keys.append(reach.send(**{"payload": {"text": "In turn"}, "thread_id": "quick"} | fields).envelope_id)
    keys.append(reach.send("At once", channel="mail").envelope_id)
    reach.send("Later", key="cancelled", send_at="2099-01-01T00:00Z")
    reach.cancel("cancelled")
    for key in (*keys, *decision_scenarios):
        wait_until_closed(reach, key)


def run_record_keeping_workflows(stack):
    async def run_workflows(client):
        await client.execute_workflow("ReachArchive", id="reach:archive-run", task_queue="agent-reach")
        archived_key = {"view": to_builtins(stack.client().status("marked"))}
        handle = await client.start_workflow("ReachRestoredKey", archived_key, id="old", task_queue="agent-reach")
        await handle.query("status")

    run_with_temporal_client(stack, run_workflows)


def start_open_scenarios(stack, receiver, smtp):
    """Start the workflows that test_releases.py completes. Return the URL paths of the approval link and the reply."""
    reach = stack.client()
    reach.send("May I?", key="approval", expect=EXPECT_APPROVAL)
    steps = [{"payload": {}, **COMPENSATION}, {"payload": {}, "expect": EXPECT_CALLBACK}]
    reach.saga(steps, key="saga", thread_id="saga")
    reach.send({"answers": [400]}, key="dead")
    reach.send({"answers": [500]}, key="head", channel="slow", thread_id="line")
    reach.send({}, key="behind", channel="slow", thread_id="line")
    for key, status in {"approval": "waiting", "saga": "waiting", "dead": "dead", "behind": "stuck"}.items():
        wait_for_status(reach, key, status)

    async def add_events_and_unmatched_callback(client):
        records = [EventRecord(Event(f"e{n}", "receipt", "long", data=["x" * 200_000, n])) for n in range(21)]
        for record in records:
            await ThreadStore(client, "agent-reach").signal_thread(ThreadUpdate("bot", "long", records=[record]))
        callback = UnmatchedCallback("hook", Callback("callback", "early", reference="a receipt"))
        await client.start_workflow("ReachParkedCallback", callback, id="reach:parked:hook:1", task_queue="agent-reach")

    run_with_temporal_client(stack, add_events_and_unmatched_callback)
    reach.events("long")
    stack.client("ada").call("POST", "agents", "other", "pause")
    stack.client("other").send({}, key="held")
    wait_for_status(stack.client("other"), "held", "held")
    urls = {
        "link": extract_link(wait_for_emails(smtp, "May I?")[0]),
        "reply": get_receiver_calls(receiver, "saga")[1].json["reach"]["reply_url"],
    }
    assert http_client.get(urls["link"]).status_code == 200
    return {name: url.removeprefix(stack.url) for name, url in urls.items()}


async def fetch_histories(client):
    histories = client.list_workflows().map_histories()
    return [{"id": history.workflow_id, "history": history.to_json_dict()} async for history in histories]


def record_release(output_directory, archive_directory):
    """Write the fixture files to `output_directory`, which must not exist."""
    output_directory.mkdir(parents=True)
    with (
        MockReceiver(secrets=[WEBHOOK_SECRET]) as receiver,
        SmtpServer() as smtp,
        create_fixture_stack(script_receiver_responses(receiver), smtp, archive_directory) as stack,
    ):
        run_closed_scenarios(stack)
        run_record_keeping_workflows(stack)
        url_paths = start_open_scenarios(stack, receiver, smtp)
        (output_directory / "paths.json").write_text(json.dumps(url_paths, indent=2) + "\n")
        stack.workers[0].stop()
        stack.client().send({}, key="unstarted")
        histories = run_with_temporal_client(stack, fetch_histories)
        (output_directory / "histories.json.xz").write_bytes(lzma.compress(json.dumps(histories).encode()))
        stack.stop()
        with tarfile.open(output_directory / "data.tar.xz", "w:xz") as tar:
            tar.add(archive_directory, "archive")
            for name, server in {"temporal": stack.temporal, "redis": stack.redis}.items():
                tar.add(
                    server.log_path.parent, name, filter=lambda entry: None if entry.name.endswith(".log") else entry
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        record_release(FIXTURES_DIRECTORY / sys.argv[1], temporary_directory)
