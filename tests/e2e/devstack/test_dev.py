import json
import os
import re
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from agent_reach import Reach
from agent_reach.channels.providers.capture import CaptureChannel, CaptureSettings
from agent_reach.core.config_file import read_sections
from agent_reach.core.delivery import Delivery, Envelope, Kind
from agent_reach.core.errors import ReachError
from agent_reach.devstack.data_directory import DataDirectory
from agent_reach.devstack.dev_config import build_effective_sections, choose_addresses, ensure_default_config
from agent_reach.devstack.ports import find_free_port
from agent_reach.devstack.services import CLI_COMMAND, DevProcess
from agent_reach.testing.waiting import wait_until


def create_dev_process(port):
    return DevProcess(["--port", str(port)], Path("dev.log").resolve())


def list_descendants(dev):
    return psutil.Process(dev.pid).children(recursive=True)


def filter_running(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def run_cli(*args):
    env = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}
    return subprocess.run([*CLI_COMMAND, *map(str, args)], env=env, capture_output=True, text=True, timeout=60)


def write_config(path, **sections):
    servers = {
        "temporal": {"address": f"127.0.0.1:{find_free_port()}"},
        "redis": {"url": f"redis://localhost:{find_free_port()}/0"},
    }
    path.write_text(json.dumps(servers | sections))
    return path


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data_directory(tmp_path):
    directory = DataDirectory(tmp_path / "data")
    with directory.acquire_lock():
        yield directory


def test_dev_without_config_delivers_persists_data_and_leaves_no_child(tmp_path):
    data_path, port = tmp_path / ".agent-reach", find_free_port()
    with create_dev_process(port) as dev:
        send_result = run_cli("send", "Hello \x1b[2J there", "--key", "first")
        assert send_result.returncode == 0, send_result.stderr
        wait_until(lambda: "Hello" in dev.read_output().partition("[inbox] first")[2])
        assert "\x1b" not in dev.read_output()

        assert httpx.get(f"{dev.ui_url}/api/v1/settings").json()["Codec"]["Endpoint"].endswith(f"{port}/codec")
        assert [path for path in (data_path, *data_path.rglob("*")) if path.stat().st_mode & 0o077] == []

        second_dev_result = run_cli("dev", "--port", find_free_port())
        assert second_dev_result.returncode != 0
        assert f"another `agent-reach dev` (process {dev.pid})" in second_dev_result.stderr

        key = read_sections(data_path / "reach.yaml")["agents"]["my-agent"]["key"]
        with Reach(f"http://127.0.0.1:{port}", api_key=key) as reach:
            assert reach.send("Once", key="kept").wait(timeout=30).status == "delivered"
        children = list_descendants(dev)
        assert len(children) >= 4
        dev.send_signal(signal.SIGKILL)
        wait_until(lambda: not filter_running(children))

    port = find_free_port()
    with create_dev_process(port) as dev, Reach(f"http://127.0.0.1:{port}", api_key=key) as reach:
        assert reach.send("Once", key="kept").duplicate
        assert "delivered" in run_cli("status", "kept").stdout

        approval_request = {"payload": {"text": "Refund?"}, "envelope_id": "ask", "expect": {"type": "approval"}}
        headers = {"Authorization": f"Bearer {key}"}
        httpx.post(f"http://127.0.0.1:{port}/v1/reach", json=approval_request, headers=headers)
        link = wait_until(lambda: re.search(r"Approve or reject: (\S+)", dev.read_output()))[1]
        assert "Refund?" in httpx.get(link).text

        children = list_descendants(dev)
        dev.terminate()
        assert dev.wait() == 0
        assert filter_running(children) == []
    captured = [json.loads(line) for line in (data_path / "inbox.jsonl").read_text().splitlines()]
    assert [message["envelope_id"] for message in captured] == ["first", "kept", "ask"]


def test_invalid_config_is_rejected_before_any_process_starts(tmp_path):
    config_path = write_config(tmp_path / "reach.yaml", channels={"hook": {"type": "webhok"}})
    result = run_cli("dev", "--config", config_path, "--port", find_free_port())
    assert result.returncode != 0
    assert "channels.hook.type" in result.stderr
    assert "Traceback" not in result.stderr
    assert list(tmp_path.rglob("*.log")) == []


def test_configured_addresses_are_used_and_defaults_are_applied(data_directory, tmp_path):
    config_path = write_config(tmp_path / "reach.yaml", agents={"bot": {"key": "${NO_SUCH_KEY:-fallback}"}})
    user_sections, port = read_sections(config_path), find_free_port()
    addresses = choose_addresses(config_path, data_directory, port)
    sections = build_effective_sections(config_path, data_directory, addresses)
    assert sections["temporal"]["address"] == user_sections["temporal"]["address"]
    assert sections["redis"]["url"] == user_sections["redis"]["url"].replace("localhost", "127.0.0.1")
    assert sections["public_url"] == f"http://127.0.0.1:{port}"
    assert sections["agents"] == user_sections["agents"]
    assert sections["payload_keys"] == [data_directory.load_keys().payload]
    assert sections["channels"]["inbox"]["path"] == str(data_directory.inbox_path)


def test_tunnel_url_is_kept_and_generated_key_still_decrypts(data_directory, tmp_path):
    config_path = write_config(tmp_path / "reach.yaml", public_url="https://t.example", payload_keys=["k" * 32])
    addresses = choose_addresses(config_path, data_directory, find_free_port())
    sections = build_effective_sections(config_path, data_directory, addresses)
    assert sections["public_url"] == "https://t.example"
    assert sections["payload_keys"] == ["k" * 32, data_directory.load_keys().payload]


def test_edits_to_generated_config_survive_port_change(data_directory):
    path = ensure_default_config(data_directory, 20001)
    path.write_text(edited := path.read_text() + "# mine\n")
    expected = edited.replace("127.0.0.1:20001", "127.0.0.1:20002")
    assert ensure_default_config(data_directory, 20002).read_text() == expected


@pytest.mark.parametrize("server_name", ["the gateway", "Temporal", "Redis"])
def test_port_conflict_error_names_port_and_fix(data_directory, tmp_path, server_name):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        used_port = listener.getsockname()[1]
        sections = {
            "Temporal": {"temporal": {"address": f"127.0.0.1:{used_port}"}},
            "Redis": {"redis": {"url": f"redis://127.0.0.1:{used_port}"}},
        }.get(server_name, {})
        config_path = write_config(tmp_path / "reach.yaml", **sections)
        with pytest.raises(ReachError, match=f"port {used_port}, required for {server_name}, is in use; free it, or"):
            choose_addresses(config_path, data_directory, find_free_port() if sections else used_port)


@pytest.mark.parametrize(
    "sections",
    [
        {"temporal": {"address": "temporal.example:7233"}},
        {"temporal": {"address": "127.0.0.1:port"}},
        {"temporal": {"tls": {}}},
        {"redis": {"url": "redis://:password@127.0.0.1:1/0"}},
    ],
)
def test_unsupported_server_settings_are_rejected(data_directory, tmp_path, sections):
    with pytest.raises(ReachError, match="run `agent-reach worker`"):
        choose_addresses(write_config(tmp_path / "reach.yaml", **sections), data_directory, find_free_port())


def test_unknown_data_format_is_rejected(tmp_path):
    (tmp_path / "format-version").write_text("2\n")
    with pytest.raises(ReachError, match="data format '2'"), DataDirectory(tmp_path).acquire_lock():
        pass


async def test_unwritable_capture_file_is_retried_with_detail(tmp_path):
    inbox = CaptureChannel("inbox", CaptureSettings(type="capture", path=tmp_path), services=None)
    outcome = await inbox.send(Delivery("id", Envelope("key", "bot"), {"text": "Hello"}))
    assert (outcome.kind, outcome.detail) == (Kind.RETRY, f"cannot write {tmp_path}: Is a directory")
    assert await inbox.available() == outcome.detail
