"""Routing and agent limits on a full stack.

The tests share one stack and run in order: the last ones change its configuration.
"""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from support.helpers import (
    SANDBOX_ENV,
    TIMEOUT_SECONDS,
    build_email_settings,
    build_webhook_settings,
    extract_link,
    get_receiver_calls,
    http_client,
    make_unique_id,
    map_in_parallel,
    script_receiver_responses,
    wait_for_emails,
    wait_for_status,
    wait_until_closed,
)
from support.redis_connection import run_with_redis

from agent_reach.core.errors import Conflict, Forbidden, InvalidRequest, RateLimited, Unauthorized
from agent_reach.core.signing import new_secret
from agent_reach.stores.redis.presence import Presence
from agent_reach.testing.receiver import Answer, MockReceiver
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until


@pytest.fixture(scope="module")
def primary_receiver(receiver):
    with MockReceiver(receiver.secrets) as server:
        yield server


@pytest.fixture(scope="module")
def router():
    responses_by_intent = {"routed": {"channel": "backup", "priority": "P1"}, "hang": Answer(hang=True)}
    with MockReceiver() as server:
        server.respond = lambda call: responses_by_intent.get(call.json.get("intent"))
        yield server


def build_rule(intent, **actions):
    return {"match": {"intent": intent}, **actions}


@pytest.fixture(scope="module")
def stack(receiver, primary_receiver, router, smtp):
    script_receiver_responses(receiver)
    config = {
        "channels": {
            **{name: build_webhook_settings(receiver, f"/{name}") for name in ("hook", "backup", "realtime")},
            "slow": build_webhook_settings(receiver, "/slow", retry=["1h"]),
            "primary": build_webhook_settings(primary_receiver, retry=["1s"] * 30),
            "no_fallback": build_webhook_settings(primary_receiver, retry=["50ms"] * 4),
            "refusing": build_webhook_settings(receiver) | {"url": None},
            "mail": build_email_settings(smtp, timeout="2s"),
        },
        "agents": {
            "capped": {"key": "capped-key", "quota": "3/h", "channels": ["hook"], "key_repeats": "3/h"},
            "looping": {"key": "looping-key", "suppress_repeats": "1h"},
        },
        "people": {
            "ada": {"addresses": {"mail": "ada@example.com"}},
            "eve": {"addresses": {"mail": "eve@example.com", "backup": "eve-phone"}},
        },
        "rules": [
            {"match": {"payload.amount": {"gt": 10000}}, "approval": {"approvers": "ada"}},
            build_rule("fan_out", channel=["hook", "refusing"], priority="P1"),
            build_rule("refused", channel="refusing", fallback="backup"),
            build_rule("page", channel="mail", fallback=[{"channel": "backup", "after": "2s"}]),
            build_rule("slow_page", channel="mail", fallback=[{"channel": "backup", "after": "1h"}]),
            build_rule("load", channel="primary", fallback="backup"),
            build_rule("canary", channel="hook", canary={"channel": "backup", "traffic_ratio": 0.5}),
            build_rule("burst", channel="mail", digest="3s", online="realtime"),
            build_rule("daily", channel="mail", digest="1d"),
        ],
        "router": {"url": router.url, "timeout": "1s"},
        "default_channel": "hook",
    }
    with Stack(config, env=SANDBOX_ENV) as stack:
        yield stack


@pytest.fixture
def bot(stack):
    return stack.client()


@pytest.fixture
def ada(stack):
    return stack.client("ada")


def send_message(reach, content="Hello", **fields):
    return reach.send(content, key=make_unique_id(), **fields).envelope_id


def format_timeline(view):
    return "\n".join(entry.detail for entry in view.timeline)


def list_outcomes(view):
    return [(delivery.channel, delivery.status) for delivery in view.deliveries]


def get_time_from_now(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def test_fan_out_reports_separate_outcome_per_channel(bot):
    key = send_message(bot, intent="fan_out")
    wait_until(lambda: list_outcomes(bot.status(key)) == [("hook", "delivered"), ("refusing", "dead")], TIMEOUT_SECONDS)
    view = bot.status(key)
    assert (view.status, view.priority) == ("dead", "P1")
    assert "the priority is P1, not P2: rule 2 matches intent" in format_timeline(view)


def test_failed_delivery_uses_fallback(bot):
    view = wait_until_closed(bot, send_message(bot, intent="refused"))
    assert list_outcomes(view) == [("refusing", "dead"), ("backup", "delivered")]
    assert "fallback: refusing failed" in format_timeline(view)


def test_timed_fallback_fires_unless_acknowledged_or_cancelled(bot, smtp, receiver):
    ignored_key = send_message(bot, intent="page", target_user="eve")
    acked_key, cancelled_key = (
        send_message(bot, text, intent="slow_page", target_user="eve") for text in ("ack me", "cancel me")
    )
    assert http_client.post(extract_link(wait_for_emails(smtp, "ack me")[0]), data={"action": "ack"}).status_code == 303
    wait_for_status(bot, cancelled_key, "delivered")
    bot.cancel(cancelled_key)
    for key in (acked_key, cancelled_key):
        assert list_outcomes(wait_until_closed(bot, key)) == [("mail", "delivered")]
    assert "not acknowledged within 2 s" in format_timeline(wait_until_closed(bot, ignored_key))
    assert [call.json["reach"]["to"] for call in get_receiver_calls(receiver, ignored_key)] == ["eve-phone"]


def test_unknown_outcome_falls_back_only_on_timer(bot, smtp):
    smtp.disconnects_after_data = True
    long_timer_key, short_timer_key = (
        send_message(bot, intent=intent, target_user="eve") for intent in ("slow_page", "page")
    )
    try:
        assert list_outcomes(wait_for_status(bot, long_timer_key, "unknown")) == [("mail", "unknown")]
        assert list_outcomes(wait_until_closed(bot, short_timer_key)) == [("mail", "unknown"), ("backup", "delivered")]
    finally:
        smtp.disconnects_after_data = False


def test_send_at_delays_delivery_and_expires_at_stops_retries(bot, receiver):
    started_at = time.monotonic()
    scheduled_key = send_message(bot, channel="hook", send_at=get_time_from_now(1.5).isoformat())
    expiring_key = send_message(bot, {"answers": [503]}, channel="slow", expires_at=get_time_from_now(1.5).isoformat())
    assert wait_until_closed(bot, scheduled_key).status == "delivered"
    assert wait_until_closed(bot, expiring_key).status == "expired"
    assert get_receiver_calls(receiver, scheduled_key)[0].time - started_at >= 1.45


def test_rule_approval_precedes_delivery_and_rejection_sends_nothing(stack, ada, receiver):
    direct_client = stack.get_direct_client()
    keys = [
        send_message(direct_client, {"amount": 20000}, channel="hook", thread_id=make_unique_id()) for _ in range(2)
    ]
    for key in keys:
        assert "needs approval: rule 1" in format_timeline(wait_for_status(direct_client, key, "waiting"))
        assert get_receiver_calls(receiver, key) == []
    approved_key, rejected_key = keys
    ada.decide(approved_key, "approve")
    ada.decide(rejected_key, "reject")
    assert [wait_until_closed(direct_client, key).status for key in keys] == ["delivered", "rejected"]
    assert (len(get_receiver_calls(receiver, approved_key)), get_receiver_calls(receiver, rejected_key)) == (1, [])


def test_saga_approval_shows_every_step_and_preserves_step_references(bot, smtp, receiver):
    steps = [
        {"payload": {"what": "reserve-a-car", "answers": [{"json": {"id": "r7"}}]}},
        {"payload": {"what": "pay-for-it", "amount": 20000, "ref": "{{ steps.0.response.id }}"}},
    ]
    key = bot.saga(steps, channel="hook").envelope_id
    link = extract_link(wait_for_emails(smtp, "reserve-a-car")[0])
    page_html = http_client.get(link).text
    assert "reserve-a-car" in page_html and "pay-for-it" in page_html and get_receiver_calls(receiver, key) == []
    http_client.post(link, data={"action": "approve"})
    view = wait_until_closed(bot, key)
    assert [step.status for step in view.steps] == ["delivered", "delivered", "approved"]
    assert get_receiver_calls(receiver, key)[1].json["payload"]["ref"] == "r7"


def test_canary_assignment_is_stable_per_thread_and_matches_route_explanation(bot):
    thread_ids = [f"thread-{number}" for number in range(4)]
    explained_channels = [
        bot.call("POST", "route", body={"intent": "canary", "thread_id": thread_id})["channel"]
        for thread_id in thread_ids
    ]
    keys = [send_message(bot, intent="canary", thread_id=thread_id) for thread_id in thread_ids * 2]
    assert set(explained_channels) == {"hook", "backup"}
    assert [wait_until_closed(bot, key).channel for key in keys] == explained_channels * 2


def test_external_router_selects_channel_and_timeout_uses_default_channel(bot, router):
    routed_key, timed_out_key = send_message(bot, intent="routed"), send_message(bot, intent="hang")
    assert ((view := wait_until_closed(bot, routed_key)).channel, view.priority) == ("backup", "P1")
    view = wait_until_closed(bot, timed_out_key)
    assert view.channel == "hook" and "the router gave no answer within 1 s" in format_timeline(view)
    assert [call.json["envelope_id"] for call in router.calls].count(timed_out_key) == 1


def test_circuit_breaker_diverts_traffic_and_recovers_without_loss(bot, ada, primary_receiver, receiver):
    def get_primary_state():
        channels = ada.call("GET", "channels")["channels"]
        return next(channel["state"] for channel in channels if channel["name"] == "primary")

    primary_receiver.respond = lambda call: 503
    keys = map_in_parallel(lambda _: send_message(bot, intent="load"), range(20))
    assert {wait_until_closed(bot, key).channel for key in keys} == {"backup"}
    assert all(len(get_receiver_calls(receiver, key)) == 1 for key in keys)
    assert len(primary_receiver.calls) < 60  # the retry schedules alone would allow 620
    wait_until(lambda: get_primary_state() == "open")
    primary_receiver.respond = None

    def has_primary_recovered():
        view = wait_until_closed(bot, send_message(bot, intent="load"))
        return view.channel == "primary" and get_primary_state() == "healthy"

    wait_until(has_primary_recovered, TIMEOUT_SECONDS, 0.2)


def test_open_breaker_without_fallback_exhausts_retries_and_ends_dead(bot, primary_receiver):
    primary_receiver.respond = lambda call: 503
    keys = map_in_parallel(lambda _: send_message(bot, channel="no_fallback"), range(6))
    views = [wait_for_status(bot, key, "dead") for key in keys]
    primary_receiver.respond = None
    assert {view.attempts for view in views} == {5}
    assert all(len(get_receiver_calls(primary_receiver, key)) >= 2 for key in keys)


def test_offline_person_receives_digest_and_online_person_receives_each_message(stack, bot, smtp):
    thread_id, fields = make_unique_id(), {"intent": "burst", "target_user": "eve"}
    stack.workers[0].stop()
    keys = [send_message(bot, f"progress-{number}.", thread_id=thread_id, **fields) for number in range(4)]
    stack.start()
    assert {wait_until_closed(bot, key).status for key in keys} == {"delivered"}
    emails = wait_for_emails(smtp, "progress-")
    received_texts = [token for email in emails for token in email.text.split() if token.startswith("progress-")]
    assert received_texts == [f"progress-{number}." for number in range(4)]
    assert len(emails) < 4 and emails[0].recipients == ["eve@example.com"]
    assert "eve is offline" in format_timeline(bot.status(keys[0]))

    run_with_redis(stack.redis, lambda connection: Presence(connection).renew_lease("eve", "bot", "tab"))
    assert wait_until_closed(bot, send_message(bot, thread_id=thread_id, **fields)).channel == "realtime"


def test_cancel_removes_item_from_digest_and_p0_bypasses_digest(bot):
    key = send_message(bot, intent="daily")
    wait_for_status(bot, key, "held")
    bot.cancel(key)
    view = wait_until_closed(bot, key)
    assert view.status == "cancelled" and "withdrawn from its digest" in format_timeline(view)
    assert wait_until_closed(bot, send_message(bot, intent="daily", priority="P0")).status == "delivered"


def test_quiet_hours_set_by_api_hold_all_except_p0_until_removed(bot, ada):
    quiet_hours = f"{get_time_from_now(-3600):%H:%M}-{get_time_from_now(3600):%H:%M}"
    person = {"addresses": {"mail": "kim@example.com"}, "quiet_hours": quiet_hours}
    ada.call("PUT", "people", "kim", body=person)
    ada.call("PUT", "groups", "night", body={"members": ["kim"]})
    assert ada.call("GET", "directory")["people"]["kim"]["quiet_hours"] == quiet_hours
    p0_key = send_message(bot, channel="mail", target_user="night", priority="P0")
    assert wait_until_closed(bot, p0_key).status == "delivered"
    key = send_message(bot, channel="mail", to="kim@example.com")
    assert "kim has quiet hours until" in format_timeline(wait_for_status(bot, key, "held"))
    ada.call("DELETE", "people", "kim")
    ada.call("POST", "agents", "bot", "resume")  # makes the held request re-evaluate its hold immediately
    assert wait_until_closed(bot, key).status == "delivered"
    with pytest.raises(Conflict, match="is defined in the configuration file"):
        ada.call("PUT", "people", "ada", body=person)
    with pytest.raises(InvalidRequest, match="is not a time zone"):
        ada.call("PUT", "people", "kim", body={"timezone": "Mars/Olympus"})


def test_pause_and_saved_rules_need_no_worker_and_survive_redis_flush(stack, ada, receiver):
    other_agent, draft_rules = stack.get_direct_client("other"), [build_rule("saved", channel="backup")]
    initial_rules = ada.call("GET", "rules")
    assert initial_rules["source"] == "file"
    stack.workers[0].stop()
    assert stack.run_cli("pause", "other", name="ada").stdout == "other: paused\n"
    saved = ada.call("PUT", "rules", body={"version": initial_rules["version"], "rules": draft_rules})
    with pytest.raises(Conflict, match="read them again"):
        ada.call("PUT", "rules", body={"version": initial_rules["version"], "rules": []})

    async def flush_redis(connection):
        async with connection.use_client() as redis:
            await redis.flushall()

    run_with_redis(stack.redis, flush_redis)
    keys = [send_message(other_agent, intent="saved", thread_id="paused") for _ in range(3)]
    stack.start()
    assert "other is paused by ada" in format_timeline(wait_for_status(other_agent, keys[0], "held"))
    assert not any(get_receiver_calls(receiver, key) for key in keys)
    ada.call("POST", "agents", "other", "resume")
    assert [wait_until_closed(other_agent, key).channel for key in keys] == ["backup"] * 3

    reset = ada.call("POST", "rules", "reset", body={"version": saved["version"]})
    rolled_back = ada.call("POST", "rules", "rollback", body={"version": reset["version"], "to": saved["version"]})
    assert (reset["rules"], rolled_back["rules"]) == (initial_rules["rules"], draft_rules)
    assert ada.call("GET", "rules", "versions")["versions"][0]["by"] == "ada"
    ada.call("POST", "rules", "reset", body={"version": rolled_back["version"]})


def test_pause_suspends_fallback_timer_for_every_request_in_thread(stack, ada):
    other_agent, fields = stack.client("other"), {"intent": "page", "target_user": "eve", "thread_id": make_unique_id()}
    ada.call("POST", "agents", "other", "pause")
    keys = [send_message(other_agent, **fields) for _ in range(2)]
    for key in keys:
        assert list_outcomes(wait_for_status(other_agent, key, "held")) == [("mail", "held")]
    for key in keys:
        other_agent.cancel(key)
    assert [wait_until_closed(other_agent, key).status for key in keys] == ["cancelled"] * 2
    ada.call("POST", "agents", "other", "resume")


def test_control_workflow_preserves_changes_across_continue_as_new(bot, ada):
    map_in_parallel(lambda n: ada.call("PUT", "people", f"p{n}", body={"addresses": {"backup": f"a{n}"}}), range(55), 3)
    assert {f"p{n}" for n in range(55)} <= ada.call("GET", "directory")["people"].keys()
    fields = {"channel": "backup", "target_user": "p54"}
    wait_until(lambda: wait_until_closed(bot, send_message(bot, **fields)).deliveries[0].to == ["a54"])


def test_route_is_explained_without_sending_and_admin_calls_require_operator(stack, bot, ada):
    output_lines = stack.run_cli("route", "--intent", "page", "--user", "eve").stdout.splitlines()
    assert output_lines[1:] == [
        "mail: for eve; rule 4 matches intent",
        "  then backup: for eve; fallback; also if unacknowledged after 2 s",
    ]
    draft = {"agent_id": "bot", "rules": [{"channel": "backup"}]}
    assert ada.call("POST", "route", body=draft)["channel"] == "backup"
    assert "may not use" in ada.call("POST", "route", body=draft | {"agent_id": "capped"})["refusal"]
    for method, *path in (("POST", "route"), ("GET", "rules"), ("POST", "agents", "bot", "resume")):
        with pytest.raises(Forbidden):
            bot.call(method, *path, body=draft)


def test_agent_limits_apply_to_gateway_and_direct_submissions(stack, receiver):
    def submit_over_http(key, **fields):
        headers = {"Authorization": "Bearer capped-key", "Idempotency-Key": key}
        body = {"payload": {}, "channel": "hook"} | fields
        return http_client.post(f"{stack.url}/v1/reach", json=body, headers=headers).status_code

    direct_client = stack.get_direct_client("capped")
    assert submit_over_http(make_unique_id(), channel="backup") == Forbidden.http_status
    assert [submit_over_http("again") for _ in range(5)] == [200] * 4 + [RateLimited.http_status]
    keys = map_in_parallel(lambda _: send_message(direct_client, channel="hook"), range(5))
    views = [wait_until_closed(direct_client, key) for key in keys]
    assert sorted(view.status for view in views) == ["delivered"] * 2 + ["dropped"] * 3
    assert all("quota of 3" in view.reason for view in views if view.status == "dropped")
    assert submit_over_http(make_unique_id()) == RateLimited.http_status


def test_repeated_content_under_new_keys_is_sent_once(stack):
    agent = stack.get_direct_client("looping")
    keys = map_in_parallel(lambda text: send_message(agent, text, channel="hook"), ["loop"] * 4 + ["distinct"])
    statuses = [wait_until_closed(agent, key).status for key in keys]
    assert sorted(statuses[:4]) == ["delivered", "dropped", "dropped", "dropped"]
    assert statuses[4] == "delivered"


def reload_config(stack, changes, expected_event="config_reloaded"):
    """Apply `changes` to the file, and wait until both the worker and the gateway log `expected_event`."""
    initial_count = stack.read_logs().count(expected_event)
    stack.rewrite_config(changes)
    wait_until(lambda: stack.read_logs().count(expected_event) >= initial_count + 2, TIMEOUT_SECONDS)


def test_agent_supplied_url_is_limited_to_allowed_networks_and_redirects_are_not_followed(stack, bot):
    with MockReceiver() as agent_receiver:
        view = wait_for_status(bot, send_message(bot, channel="hook", to=agent_receiver.url), "dead")
        assert "not public" in view.reason and agent_receiver.calls == []
        reload_config(stack, {"allowed_networks": ["127.0.0.1/32"]})
        agent_receiver.script(Answer(307, headers={"Location": f"{agent_receiver.url}/elsewhere"}))
        wait_for_status(bot, send_message(bot, channel="hook", to=agent_receiver.url), "dead")
        assert wait_until_closed(bot, send_message(bot, channel="hook", to=agent_receiver.url)).status == "delivered"
        assert [call.path for call in agent_receiver.calls] == ["/", "/"]


def test_reload_applies_channel_and_key_changes_and_ignores_invalid_config(stack, bot, receiver):
    reload_config(
        stack, {"channels": {"temporary": build_webhook_settings(receiver, secrets=[*receiver.secrets, new_secret()])}}
    )
    old_key_client = stack.client("other")
    stack.client("ada").call("POST", "agents", "bot", "pause")
    key = send_message(bot, channel="temporary")
    wait_for_status(bot, key, "held")
    reload_config(stack, {"channels": {"temporary": None}, "agents": {"other": {"key": "a-new-key"}}})
    stack.client("ada").call("POST", "agents", "bot", "resume")
    assert "no longer configured" in wait_for_status(bot, key, "dead").reason
    with pytest.raises(Unauthorized):
        send_message(old_key_client)

    valid_config = json.loads(stack.config_path.read_text())
    reload_config(stack, {"default_channel": "nowhere"}, "config_refused")
    reload_config(stack, {"default_channel": "backup", "payload_keys": ["another key, long enough"]}, "config_refused")
    assert "payload_keys: cannot change while running" in stack.read_logs()
    assert wait_until_closed(bot, send_message(bot)).channel == "hook"
    stack.rewrite_config(valid_config)
