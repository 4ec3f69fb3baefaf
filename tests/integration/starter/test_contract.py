import json
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from agent_reach.cli.verify import verify_receiver
from agent_reach.core import signing
from agent_reach.core.errors import Unauthorized
from agent_reach.devstack.ports import find_free_port
from agent_reach.inbox import Inbox, SqlStore
from agent_reach.testing.receiver import Answer, MockReceiver

SECRET, RETIRED_SECRET = signing.new_secret(), signing.new_secret()
REJECTION_CHECKS = {"missing key", "missing signature", "altered body", "stale timestamp", "retired secret"}
REPEAT_CHECKS = {"repeat", "concurrent repeats", "repeat after 0 s"}
COMPENSATION_CHECK = "compensation after partial success"


class FakeReceiver:
    """A receiver that satisfies the contract, except for `defects`."""

    def __init__(self, *defects):
        self.defects, self.effect_count, self.responses, self.blocked_ids = defects, 0, {}, set()

    def __call__(self, call):
        if call.method == "GET":
            return Answer(json=self.effect_count)
        headers, key = call.headers, call.delivery_id
        if "first signature only" in self.defects:
            headers = headers | {"webhook-signature": headers.get("webhook-signature", "").split(" ")[0]}
        secrets = [SECRET, RETIRED_SECRET] if "accepts retired secret" in self.defects else [SECRET]
        try:
            if "no signature check" not in self.defects:
                signing.verify_signature(
                    secrets, headers, call.body, 1e9 if "no timestamp check" in self.defects else 300
                )
        except Unauthorized:
            return 401
        if key in self.blocked_ids and "accepts late step" not in self.defects:
            return 410
        if key in self.responses and "no deduplication" not in self.defects:
            self.effect_count += "repeat has effect" in self.defects
            return self.responses[key]
        if step_id := call.json["reach"].get("compensates"):
            self.blocked_ids.add(step_id)
            self.effect_count -= step_id in self.responses or "undoes missing step" in self.defects
        else:
            self.effect_count += 1
        self.responses[key] = {"ok": key} if "echoes key" in self.defects else {"row": len(self.responses)}
        return self.responses[key]


@contextmanager
def serve_mock(respond):
    with MockReceiver() as server:
        server.respond = respond
        yield server


def run_verify(url, *options):
    return CliRunner().invoke(verify_receiver, [url, *options], env={"REACH_WEBHOOK_SECRET": SECRET})


def get_failed_checks(respond, *options, with_effects_url=False):
    with serve_mock(respond) as server:
        effects_options = ["--effects-url", server.url] if with_effects_url else []
        result = run_verify(
            server.url, "--json", "--delay=0s", "--retired-secret", RETIRED_SECRET, *effects_options, *options
        )
    report = json.loads(result.output)
    failed_checks = {check["check"] for check in report["checks"] if not check["passed"]}
    assert (result.exit_code, report["passed"]) == ((1, False) if failed_checks else (0, True))
    return failed_checks


def test_inbox_passes_and_late_repeat_waits_for_delay(tmp_path):
    inbox, handled_messages = Inbox(SECRET, SqlStore(f"sqlite:///{tmp_path}/inbox.db")), []

    def respond(call):
        reply = inbox.receive(call.headers, call.body, handled_messages.append, undo=handled_messages.append)
        return Answer(reply.status, body=reply.body, headers=reply.headers)

    with serve_mock(respond) as server:
        result = run_verify(server.url, "--delay=400ms", '--payload={"n": 1}', '--undo-payload={"n": -1}')
    assert result.exit_code == 0, result.output
    assert result.output.endswith("pass  repeat after 0.4 s\n\n11 of 11 checks passed\n")
    assert server.calls[-1].delivery_id == server.calls[0].delivery_id
    assert server.calls[-1].time - server.calls[0].time >= 0.4
    assert [message.payload for message in handled_messages[-2:]] == [{"n": 1}, {"n": -1}]


def test_receiver_that_always_returns_200_fails():
    assert get_failed_checks(lambda call: {"ok": True}) == REJECTION_CHECKS | REPEAT_CHECKS | {COMPENSATION_CHECK}


@pytest.mark.parametrize(
    ("defects", "with_effects_url", "expected"),
    [
        ([], False, set()),
        ([], True, set()),
        (["echoes key"], True, set()),
        (["no signature check"], False, REJECTION_CHECKS),
        (["no timestamp check"], False, {"stale timestamp"}),
        (["accepts retired secret"], False, {"retired secret"}),
        (["first signature only"], False, {"both signatures in a rotation"}),
        (["no deduplication"], False, REPEAT_CHECKS | {COMPENSATION_CHECK}),
        (["no deduplication", "echoes key"], False, REPEAT_CHECKS | {COMPENSATION_CHECK}),
        (["repeat has effect"], True, REPEAT_CHECKS | {COMPENSATION_CHECK}),
        (["accepts late step"], False, {COMPENSATION_CHECK}),
        (["undoes missing step"], True, {COMPENSATION_CHECK}),
    ],
)
def test_each_defect_fails_only_its_checks(defects, with_effects_url, expected):
    assert get_failed_checks(FakeReceiver(*defects), with_effects_url=with_effects_url) == expected


def test_no_compensation_option_sends_no_compensation():
    receiver = FakeReceiver("accepts late step")
    assert (get_failed_checks(receiver, "--no-compensation"), receiver.blocked_ids) == (set(), set())


def test_unreachable_or_always_rejecting_receiver_passes_no_check():
    assert get_failed_checks(lambda call: 401) == {"accepts a signed message"}
    result = run_verify(f"http://127.0.0.1:{find_free_port()}/?token=hunter2")
    assert (result.exit_code, "0 of 1" in result.output, "hunter2" in result.output) == (1, True, False)


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [("--secret=hunter2", "whsec_"), ("--payload=[]", "JSON object"), ("--delay=soon", "15s")],
)
def test_invalid_option_is_reported_before_any_request(option, expected_message):
    with serve_mock(None) as server:
        result = run_verify(server.url, option)
    assert (result.exit_code, expected_message in result.output, "hunter2" in result.output) == (2, True, False)
    assert server.calls == []
