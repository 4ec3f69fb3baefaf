"""The archive, the audit log, `doctor` and `/healthz`.

The tests share one stack and run in order: the last ones delete its data and kill its processes.
"""

import json
from datetime import timedelta

import boto3
import pytest
import redis
from moto.server import ThreadedMotoServer
from support.helpers import (
    TIMEOUT_SECONDS,
    build_webhook_settings,
    get_receiver_calls,
    http_client,
    make_unique_id,
    run_with_temporal_client,
    script_receiver_responses,
    wait_for_status,
    wait_until_closed,
)

from agent_reach import ConfigError, Forbidden, KeyReused, NotFound, Unavailable
from agent_reach.core.config.archive import ArchiveConfig
from agent_reach.core.config_file import load_config
from agent_reach.core.security.encryption import UnreadableRecord
from agent_reach.devstack.ports import find_free_port
from agent_reach.services.archive.archiver import Archiver
from agent_reach.stores.archive.records import Archive
from agent_reach.stores.archive.storage import LocalDirectoryStorage
from agent_reach.stores.temporal.namespace import count_workflows
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

SENSITIVE_TEXT = "only-for-zoe@example.org"


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("archive")


@pytest.fixture(scope="module")
def stack(receiver, archive_directory):
    unreachable = build_webhook_settings(receiver) | {"url": f"http://127.0.0.1:{find_free_port()}/"}
    config = {
        "channels": {"hook": build_webhook_settings(script_receiver_responses(receiver)), "unreachable": unreachable},
        "default_channel": "hook",
        "people": {"ada": {"addresses": {"hook": "ada"}}},
        "archive": {"folder": str(archive_directory), "every": "24h"},
    }
    with Stack(config) as stack:
        yield stack


@pytest.fixture(scope="module")
def closed_keys(stack):
    """The keys of three requests that Temporal's visibility index lists as closed."""
    keys = [stack.client().send(SENSITIVE_TEXT, key=make_unique_id("a/b 钥")).envelope_id for _ in range(3)]
    for key in keys:
        wait_until_closed(stack.client(), key)
    wait_until(lambda: {*keys} <= {row.envelope_id for row in stack.client().list().requests if row.closed})
    return keys


def count_matching_workflows(stack, query):
    return run_with_temporal_client(stack, lambda client: count_workflows(client, query))


def load_config_with_archive(stack, **archive_settings):
    return load_config(stack.config_path).copy(update={"archive": ArchiveConfig(**archive_settings)})


def run_archiver(stack, config, wrap_client=lambda client: client):
    return run_with_temporal_client(stack, lambda client: Archiver(config, wrap_client(client)).run())


def list_archived_keys(config, keys):
    return sorted(record.key for record in Archive(config).iterate_records("requests") if record.key in keys)


def wait_for_audit_entries(stack, **filters):
    return wait_until(lambda: stack.client("ada").call("GET", "audit", **filters)["entries"], TIMEOUT_SECONDS)


def restore_keys(stack, *keys):
    result = stack.run_cli("archive", "restore", *keys, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def restart_with_empty_stores(stack):
    for process in stack.processes:
        process.kill()
    for path in stack.temporal.log_path.parent.glob("temporal.db*"):
        path.unlink()
    stack.redis.erase_data()
    stack.start()


def get_health(stack):
    response = http_client.get(f"{stack.url}/healthz")
    unhealthy_parts = {name for name, part in response.json()["parts"].items() if part["status"] != "ok"}
    return response.status_code, response.json()["status"], unhealthy_parts


def run_doctor(stack):
    result = stack.run_cli("doctor", "--json")
    return result.returncode, {finding["part"]: finding for finding in json.loads(result.stdout)["findings"]}


def test_requests_are_archived_once_despite_crash_and_index_lag(stack, closed_keys, tmp_path, monkeypatch):
    config, original_write = load_config_with_archive(stack, folder=tmp_path), LocalDirectoryStorage.write

    def simulate_index_lag(client):
        list_workflows, exclusion = client.list_workflows, f"WorkflowId != '{closed_keys[0]}'"
        client.list_workflows = lambda query, **options: list_workflows(f"{query} AND {exclusion}", **options)
        return client

    def write_and_crash(self, name, source):
        original_write(self, name, source)
        raise Unavailable("crashed")

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="crashed"):
        patch.setattr(LocalDirectoryStorage, "write", write_and_crash)
        run_archiver(stack, config, simulate_index_lag)
    run_archiver(stack, config, simulate_index_lag)
    assert list_archived_keys(config, closed_keys) == sorted(closed_keys[1:])

    assert run_archiver(stack, config)["requests"] == 1
    assert run_archiver(stack, config)["requests"] == 0
    assert list_archived_keys(config, closed_keys) == sorted(closed_keys)


def test_corrupt_archive_file_is_reported_unmodified_and_deleted_file_is_rewritten(stack, closed_keys, tmp_path):
    config = load_config_with_archive(stack, folder=tmp_path)
    run_archiver(stack, config)
    path = next(tmp_path.glob("requests/*/*.jsonl"))
    path.write_text('{"format": 1, "id"')
    with pytest.raises(UnreadableRecord, match=f"{path.name}, line 1: is not a valid archive record"):
        run_archiver(stack, config)
    assert path.read_text() == '{"format": 1, "id"'
    path.unlink()
    run_archiver(stack, config)
    assert list_archived_keys(config, closed_keys) == sorted(closed_keys)


@pytest.mark.parametrize("settings, is_plaintext", [({}, False), ({"encrypt": False}, True)])
def test_archive_is_plaintext_only_with_encryption_disabled(stack, closed_keys, tmp_path, settings, is_plaintext):
    run_archiver(stack, load_config_with_archive(stack, folder=tmp_path, **settings))
    text = "".join(path.read_text() for path in tmp_path.glob("requests/*/*.jsonl"))
    assert {json.loads(line)["format"] for line in text.splitlines()} == {1}
    assert (SENSITIVE_TEXT in text) is is_plaintext


def test_archive_is_stored_in_s3_bucket(stack, closed_keys):
    server = ThreadedMotoServer("127.0.0.1", port := find_free_port(), verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{port}"
        s3_settings = {"bucket": "reach", "prefix": "prod", "endpoint_url": url, "region": "us-east-1"}
        s3_settings |= {"access_key_id": "testing", "secret_access_key": "testing"}
        config = load_config_with_archive(stack, s3=s3_settings)
        with pytest.raises(Unavailable, match="NoSuchBucket"):
            run_archiver(stack, config)
        credentials = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        bucket = boto3.resource("s3", "us-east-1", endpoint_url=url, **credentials).create_bucket(Bucket="reach")
        run_archiver(stack, config)
        assert run_archiver(stack, config)["requests"] == 0
        assert list_archived_keys(config, closed_keys) == sorted(closed_keys)
        assert {item.key.split("/")[0] for item in bucket.objects.all()} == {"prod"}
    finally:
        server.stop()


@pytest.mark.parametrize("settings", [{}, {"folder": "a", "s3": {"bucket": "b"}}, {"folder": "a", "every": "3d"}])
def test_archive_config_requires_one_storage_and_interval_within_retention(settings):
    with pytest.raises(ConfigError, match="either folder or s3|1s to 24h"):
        ArchiveConfig.parse(settings, ConfigError)


def test_schedule_archives_requests_and_closes_audit_workflows_after_archiving(stack, closed_keys, archive_directory):
    key = make_unique_id()
    stack.client().send({"answers": [400]}, key=key)
    wait_for_status(stack.client(), key, "dead")
    stack.client("ben").decide(key, "drop", comment=SENSITIVE_TEXT)
    (entry,) = wait_for_audit_entries(stack, target=key)
    assert (entry["who"], entry["action"]) == ("ben", "drop") and SENSITIVE_TEXT in entry["detail"]
    open_audit_query = f"WorkflowId = 'reach:audit:{entry['id']}' AND ExecutionStatus = 'Running'"
    open_archive_query = "WorkflowType = 'ReachArchive' AND ExecutionStatus = 'Running'"
    wait_until(lambda: not count_matching_workflows(stack, open_archive_query), TIMEOUT_SECONDS)

    async def trigger_schedule(client):
        schedule = client.get_schedule_handle("reach:archive")
        await schedule.trigger()
        return (await schedule.describe()).schedule.spec.intervals[0].every

    assert run_with_temporal_client(stack, trigger_schedule) == timedelta(hours=24)
    wait_until(lambda: not count_matching_workflows(stack, open_audit_query), TIMEOUT_SECONDS)
    assert list_archived_keys(load_config(stack.config_path), closed_keys) == sorted(closed_keys)
    assert json.loads(stack.run_cli("archive", "show", "--audit", key, "--json").stdout) == entry
    assert not any(SENSITIVE_TEXT in path.read_text() for path in archive_directory.rglob("*.jsonl"))


def test_every_decision_and_cancel_path_is_audited(stack):
    bot, ada = stack.client(), stack.client("ada")
    keys = [make_unique_id() for _ in range(3)]
    signed_key, cancelled_key, bulk_key = keys
    for key in keys:
        bot.send({"answers": [400]}, key=key, task_id=key)
    wait_until(lambda: len(ada.list(status="dead").requests) == 3, TIMEOUT_SECONDS)
    ada.call("POST", "reach", signed_key, "decision", body={"action": "drop"}, sign_only=True)
    ada.cancel(cancelled_key)
    ada.call(
        "POST", "decisions", body={"where": {"status": "dead", "task_id": bulk_key}, "decision": {"action": "drop"}}
    )

    entries_by_request = [
        [(entry["who"], entry["action"], entry["detail"]) for entry in wait_for_audit_entries(stack, target=key)]
        for key in keys
    ]
    assert entries_by_request == [
        [("ada", "drop", "via: a signal to paste")],
        [("ada", "cancel", "via: API")],
        [("ada", "drop", "via: API, in a set")],
    ]
    first_page = ada.call("GET", "audit", who="ada", limit=2)
    second_page = ada.call("GET", "audit", who="ada", cursor=first_page["cursor"])
    assert sorted(entry["target"] for entry in first_page["entries"] + second_page["entries"]) == sorted(keys)
    with pytest.raises(Forbidden):
        bot.call("GET", "audit")


def test_doctor_reports_each_failed_check_with_fix(stack):
    redis.Redis.from_url(stack.redis.url).config_set("maxmemory-policy", "allkeys-lru")
    exit_code, findings = run_doctor(stack)
    failed_checks = {part: finding["status"] for part, finding in findings.items() if finding["status"] != "ok"}
    assert exit_code == 1
    assert failed_checks == {
        "channel unreachable": "down",
        "redis_eviction": "warning",
        "escalation": "warning",
        "approver ben": "warning",
    }
    assert all(findings[part]["fix"] for part in failed_checks)
    assert {"retention", "search_attributes", "workers", "archive", "redis_persistence"} <= findings.keys()


def test_restored_keys_deduplicate_same_content_and_reject_different_content(stack, closed_keys, receiver):
    bot, batch_key = stack.client(), make_unique_id("batch")
    item_keys = [make_unique_id("item") for _ in range(3)]
    messages = [{"envelope_id": key, "payload": {"text": SENSITIVE_TEXT}} for key in item_keys]
    wait_until_closed(bot, bot.send_many(messages, key=batch_key).envelope_id)
    completed_batch_query = f"WorkflowId = '{batch_key}' AND ExecutionStatus = 'Completed'"
    wait_until(lambda: count_matching_workflows(stack, completed_batch_query), TIMEOUT_SECONDS)
    assert stack.run_cli("archive", "run").returncode == 0
    # A key that Temporal still retains is restored too, because retention would otherwise delete it later.
    assert restore_keys(stack, closed_keys[0]) == {"restored": 1, "skipped": 0}

    restart_with_empty_stores(stack)
    with pytest.raises(NotFound):
        bot.status(closed_keys[0])
    assert restore_keys(stack)["restored"] >= len([*closed_keys, batch_key, *item_keys])
    for key in (closed_keys[0], item_keys[0]):
        assert bot.send(SENSITIVE_TEXT, key=key).duplicate
        with pytest.raises(KeyReused):
            bot.send("something else", key=key)
        with pytest.raises(KeyReused):
            stack.client("other").send(SENSITIVE_TEXT, key=key)
        assert wait_until_closed(bot, key).status == "delivered"
    assert bot.send_many(messages, key=batch_key).duplicate

    # Restored keys are open workflows, which retention never deletes.
    open_restored_query = f"WorkflowId IN {(batch_key, *item_keys)} AND ExecutionStatus = 'Running'"
    wait_until(lambda: count_matching_workflows(stack, open_restored_query) == 4, TIMEOUT_SECONDS)
    new_batch = bot.send_many(messages, key=make_unique_id("batch"))
    assert wait_until_closed(bot, new_batch.envelope_id).status == "delivered"
    assert [len(get_receiver_calls(receiver, key)) for key in (closed_keys[0], *item_keys)] == [1] * 4


def test_healthz_and_audit_log_stay_accurate_as_components_fail(stack):
    wait_until(lambda: get_health(stack) == (200, "ok", set()), TIMEOUT_SECONDS)
    key = stack.client().send("later", key=make_unique_id(), send_at="2099-01-01T00:00:00Z").envelope_id
    stack.workers[0].kill()
    stack.redis.kill()
    assert get_health(stack) == (200, "degraded", {"workers", "redis"})

    assert not stack.client().send("still accepted", key=make_unique_id()).duplicate
    sign_in_page = http_client.get(f"{stack.url}/console/sign-in")
    form_data = {"csrf": next(iter(sign_in_page.cookies.values())), "key": stack.get_key("ben")}
    assert http_client.post(f"{stack.url}/console/sign-in", data=form_data).status_code == 303
    assert [entry["who"] for entry in wait_for_audit_entries(stack, action="sign_in")] == ["ben"]
    assert key in http_client.get(f"{stack.url}/console/requests").text

    stack.temporal.kill()
    assert get_health(stack) == (503, "down", {"temporal", "redis"})
