import json
import subprocess

import pytest
from click.testing import CliRunner

from agent_reach.cli import main


@pytest.fixture
def run_cli(stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke_cli(*args, input=b"", **env):
        env = {"REACH_URL": stack.url, "REACH_API_KEY": stack.get_key(), **env}
        return CliRunner(mix_stderr=False).invoke(main, args, input, env, catch_exceptions=False)

    return invoke_cli


JSON_REQUEST = '{\n  "thread_id": 7,\n  "priority": "p1",\n  "payload": {"text": "Grüße"}\n}\n'
YAML_REQUEST = "thread_id: 7\npriority: p1\npayload:\n  text: Grüße\n"


def test_flags_files_and_stdin_build_identical_request(run_cli, tmp_path, unique_id):
    result = run_cli("send", "Grüße", "--key", unique_id, "--thread", "7", "--priority", "P1")
    assert result.stdout == f"{unique_id}: accepted\n"
    for text, suffix in ((JSON_REQUEST, "json"), (YAML_REQUEST, "yaml")):
        for content in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
            (file := tmp_path / f"request.{suffix}").write_bytes(content)
            for source in (["--file", str(file)], ["-"], []):
                result = run_cli("send", *source, "--key", unique_id, input=content)
                assert result.stdout == f"{unique_id}: already accepted\n"
    assert run_cli("send", "--key", unique_id, "--title", "New", input=JSON_REQUEST).exit_code == 1


@pytest.mark.parametrize(
    ("args", "input", "expected_message"),
    [
        ([], b"", "standard input is empty"),
        ([], b"```yaml\npayload: {}\n```", "remove the lines with ```"),
        ([], "priority:\N{NO-BREAK SPACE}P1\npayload: {}".encode(), "no-break space"),
        ([], b"payload:\n\ttext: Hi", "not tabs"),
        ([], b"PAYLOAD: {}", "did you mean 'payload'"),
        ([], b"Hello", "expected a request"),
        ([], '{"payload": {"text": "é"}}'.encode("cp1252"), "save it as UTF-8"),
        ([], b'{"payload": {}}\n{"payload": }', "line 2: this is not JSON"),
        ([], b'{"payload": {}}\n\n{"paylod": {}}', "line 3: unknown key 'paylod'"),
        ([], b'{"to": "a", "to": "b", "payload": {}}', "duplicate key 'to'"),
        (["--file", "missing.json"], b"", "cannot read missing.json"),
        (["saved.json"], b"", "pass --file saved.json"),
        (["Hi", "--approver", "ada"], b"", "add --expect"),
        (["Hi", "--wait", "soon"], b"", "not a duration"),
    ],
)
def test_bad_input_exits_with_2_and_names_cause(run_cli, tmp_path, args, input, expected_message):
    (tmp_path / "saved.json").write_text("{}")
    result = run_cli("send", *args, input=input)
    assert (result.exit_code, expected_message in result.stderr) == (2, True), result.stderr


def test_wait_exits_with_0_only_on_success(run_cli, decide_when_waiting, unique_id):
    assert run_cli("send", "Hi", "--wait", "60").exit_code == 0
    assert run_cli("send", "Hi", "--wait", "60", "--channel", "rejecting").exit_code == 4
    assert run_cli("send", "Go?", "--expect", "approval", "--key", unique_id, "--wait", "200ms").exit_code == 5
    assert run_cli("status", unique_id).exit_code == 0
    decide_when_waiting(unique_id, "reject")
    assert run_cli("status", unique_id, "--wait", "60").exit_code == 4
    assert run_cli("status", "no-such-key").exit_code == 1


def test_watch_and_events_print_answer_to_question(run_cli, spawn_python, decide_when_waiting, unique_id):
    run_cli("send", "Which?", "--expect", "answer", "--choice", "a", "--choice", "b", "--key", unique_id)
    with spawn_python("-m", "agent_reach", "status", unique_id, "--watch") as process:
        assert "accepted" in process.stdout.readline()
        decide_when_waiting(unique_id, "answer", answer="b")
        output = process.stdout.read()
        assert (process.wait(30), output.count(" waiting "), output.splitlines()[-1]) == (0, 1, 'Answer: "b"')
    assert json.loads(run_cli("events", unique_id, "--json").stdout)["data"]["answer"] == "b"


def test_json_lines_are_sent_once_in_order_and_failures_are_listed(run_cli, wait_for_messages, unique_id):
    lines = [{"thread_id": unique_id, "payload": {"n": number}} for number in range(3)]
    lines.append({"channel": "rejecting", "payload": {}})
    content = "\r\n".join(map(json.dumps, lines)) + "\r\n\r\n"
    first, second = (run_cli("send", "--key", unique_id, "--wait", "60", "--json", input=content) for _ in range(2))
    result = json.loads(first.stdout)
    assert (first.exit_code, result["items"]) == (4, {"delivered": 3, "dead": 1})
    assert [item["envelope_id"] for item in result["failed"]] == [f"{unique_id}-4"]
    assert json.loads(second.stdout)["duplicate"]
    assert [message["payload"]["n"] for message in wait_for_messages(unique_id, 3)] == [0, 1, 2]
    assert run_cli("items", unique_id, "--status", "dead").stdout.startswith(f"{unique_id}-4: dead")
    page = run_cli("items", unique_id, "--limit", "3")
    assert page.stdout == "".join(f"{unique_id}-{number}: delivered\n" for number in (1, 2, 3))
    assert run_cli("items", unique_id, "--cursor", page.stderr.split()[-1]).stdout.startswith(f"{unique_id}-4: dead")


def test_completion_script_is_valid_and_completes_options(run_cli):
    script = run_cli("completion", "bash").stdout
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert "_AGENT_REACH_COMPLETE=bash_complete" in script
    completion_env = {
        "_AGENT_REACH_COMPLETE": "bash_complete",
        "COMP_WORDS": "agent-reach send --prio",
        "COMP_CWORD": "2",
    }
    assert run_cli(**completion_env).stdout == "plain,--priority\n"


def test_each_flag_sets_its_field(run_cli, reach, unique_id):
    flag_fields = {
        "channel": "hook",
        "intent": "i",
        "send_at": "2099-01-01T00:00Z",
        "expires_at": "2099-01-02T00:00Z",
    }
    flags = [part for field, value in flag_fields.items() for part in (f"--{field.replace('_', '-')}", value)]
    flags += ["--payload", '{"n": 1}', "--title", "T", "--to", "a", "--thread", unique_id, "--task", "t"]
    assert run_cli("send", "Hi", "--key", unique_id, *flags, "--sequence", "2", "--unordered").exit_code == 0
    fields = {"to": "a", "thread_id": unique_id, "task_id": "t", "sequence": 2, "ordered": False}
    assert reach.send({"n": 1, "text": "Hi", "title": "T"}, key=unique_id, **flag_fields, **fields).duplicate
