"""The histories and server data of every earlier release must load in this release without loss."""

import json
import shutil
import tarfile

import pytest
from support.helpers import get_receiver_calls, http_client, wait_for_events, wait_until_closed
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from upgrade.fixture_stack import PAYLOAD_KEY, RELEASE_DIRECTORIES, WEBHOOK_SECRET, create_fixture_stack, load_histories

from agent_reach.core.security.encryption import PayloadCipher
from agent_reach.stores.temporal.codec import create_data_converter
from agent_reach.stores.temporal.workarounds import PatchedWorkflowRunner
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.smtp import SmtpServer
from agent_reach.worker import WORKFLOWS

parametrize_releases = pytest.mark.parametrize("release_directory", RELEASE_DIRECTORIES, ids=lambda path: path.name)


@parametrize_releases
async def test_recorded_histories_replay_in_sandbox(release_directory):
    entries = load_histories(release_directory)

    async def iterate_histories():
        for entry in entries:
            yield WorkflowHistory.from_json(entry["id"], entry["history"])

    converter = create_data_converter(PayloadCipher([PAYLOAD_KEY]))
    replayer = Replayer(
        workflows=WORKFLOWS, workflow_runner=PatchedWorkflowRunner(sandboxed=True), data_converter=converter
    )
    result = await replayer.replay_workflows(iterate_histories(), raise_on_replay_failure=False)
    assert result.replay_failures == {} and len(entries) > 30


def test_latest_release_has_history_for_every_workflow_type():
    start_events = [entry["history"]["events"][0] for entry in load_histories(RELEASE_DIRECTORIES[-1])]
    recorded_types = {
        event["workflowExecutionStartedEventAttributes"]["workflowType"]["name"] for event in start_events
    }
    definitions = [getattr(workflow_class, "__temporal_workflow_definition") for workflow_class in WORKFLOWS]
    assert recorded_types == {definition.name for definition in definitions}


@parametrize_releases
def test_recorded_server_data_loads_and_open_requests_complete(release_directory, tmp_path):
    url_paths = json.loads((release_directory / "paths.json").read_text())
    with tarfile.open(release_directory / "data.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    with MockReceiver(secrets=[WEBHOOK_SECRET]) as receiver, SmtpServer() as smtp:
        stack = create_fixture_stack(receiver, smtp, tmp_path / "archive")
        for name, server in {"temporal": stack.temporal, "redis": stack.redis}.items():
            shutil.copytree(tmp_path / name, server.log_path.parent, dirs_exist_ok=True)
        with stack:
            reach, operators = stack.client(), (stack.client("ada"), stack.client("ben"))
            assert reach.send({"answers": [400]}, key="dead").duplicate
            http_client.post(stack.url + url_paths["link"], data={"action": "approve"})
            http_client.post(stack.url + url_paths["reply"], json={"type": "rejected"})
            for operator in operators:
                operator.decide("dead", "replay")
            reach.cancel("head")
            assert stack.client("other").status("held").status == "held"
            operators[0].call("POST", "agents", "other", "resume")
            expected_statuses = {"approval": "approved", "saga": "compensated", "head": "cancelled"}
            expected_statuses |= dict.fromkeys(["dead", "behind", "unstarted", "held"], "delivered")
            assert {key: wait_until_closed(operators[0], key).status for key in expected_statuses} == expected_statuses
            assert [call.json["payload"] for call in get_receiver_calls(receiver, "saga")] == [{"undo": True}]
            result = stack.run_cli("archive", "show", "marked", "--json")
            assert json.loads(result.stdout)["view"]["status"] == "delivered", result.stderr
            assert [event.data[1] for event in wait_for_events(reach, "long", 21)] == list(range(21))
