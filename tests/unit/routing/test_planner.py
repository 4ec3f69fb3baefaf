"""The planner, which is a pure function of a policy and a request."""

import asyncio
import time
from datetime import datetime

import pytest

from agent_reach.channels.base import ChannelServices
from agent_reach.channels.registry import build_channels
from agent_reach.core.config.people import Contact
from agent_reach.core.config.rule_matching import matches_conditions
from agent_reach.core.config_file import parse_config
from agent_reach.core.control_state import ControlState
from agent_reach.core.errors import ConfigError, Forbidden
from agent_reach.core.request import parse_request
from agent_reach.routing.planner import Planner
from agent_reach.routing.policy import Policy
from agent_reach.services.container import Container

PEOPLE = {
    "ada": {"operator_key": "ada-key", "addresses": {"a": "ada-a"}},
    "eve": {"addresses": {"a": "eve-a", "b": "eve-b"}, "prefer": ["b", "a"], "opt_out": {"intents": "ads"}},
    "max": {"addresses": {"a": "max-a", "b": "max-b"}, "prefer": "a", "opt_out": {"channels": "b"}},
}


def route_by_intent(request):
    """An external router that returns the intent as the channel, except for the intents `hang` and `crash`."""
    if request["intent"] == "hang":
        time.sleep(30)
    return {"channel": request["intent"], "priority": "P0"} if request["intent"] != "crash" else 1 / 0


def build_config(*rules, agent=None, **sections):
    config = {
        "payload_keys": ["p" * 16],
        "link_keys": ["l" * 16],
        "agents": {"bot": agent or {}},
        "people": PEOPLE,
        "groups": {"team": ["eve", "max"]},
        "channels": {name: {"type": "capture"} for name in "abc"},
        "rules": list(rules),
        "default_channel": "c",
    }
    return parse_config(config | sections)


def build_policy(*rules, agent=None):
    config = build_config(*rules, agent=agent)
    # Planning reads only a channel's settings and capabilities, so the channels need no connections.
    return Policy(config, ControlState(), build_channels(ChannelServices(config, None, None, None)))


def build_request(**fields):
    return parse_request({"envelope_id": "k", "agent_id": "bot", "payload": {}} | fields)


def build_plan(policy, **fields):
    return Planner(policy, build_request(**fields)).build_plan()


def plan_chains(policy, **fields):
    """Return the fallback chain of each recipient of the last step, as tuples of a channel and its addresses."""
    recipients = build_plan(policy, **fields).steps[-1].recipients
    return [[(target.channel, *target.to) for target in recipient.targets] for recipient in recipients]


@pytest.mark.parametrize(
    ("condition", "matching_values", "other_values"),
    [
        ({"gt": 10000}, [10000.5, "20000", [1, 10001]], [10000, None, True, "much", "NaN"]),
        ({"gte": 1, "lt": 3}, [1, 2.9], [0, 3]),
        (["eu", "us"], ["eu", "US", ["cn", "us"]], ["cn", None]),
        (5, [5, 5.0, "5"], [6, True]),
        ({"not": ["eu"]}, ["us", None, ["eu", "us"]], ["eu"]),
        ({"contains": "disk"}, ["The Disk is full"], ["cpu", None]),
        ({"exists": True}, [0, False, ""], [None]),
    ],
)
def test_conditions_match_values_at_payload_path(condition, matching_values, other_values):
    def is_match(value):
        return matches_conditions({"payload.a.b": condition}, {"payload": {"a": {"b": value}}})

    assert [value for value in matching_values + other_values if is_match(value)] == matching_values


@pytest.mark.parametrize(
    ("rule", "expected_error"),
    [
        ({"match": {"intnet": "x"}, "channel": "a"}, "did you mean 'intent'"),
        ({"match": {"payload.n": {"above": 1}}, "channel": "a"}, "no comparison 'above'"),
        ({"match": {"priority": {"gt": "P1"}}, "channel": "a"}, "gt takes a number"),
        ({"match": {}}, "needs a channel, a priority or an approval"),
        ({"channel": "a", "canary": {"channel": "z", "traffic_ratio": 0.1}}, "no channel 'z'"),
        ({"channel": "a", "canary": {"channel": "b", "traffic_ratio": 10}}, "traffic_ratio"),
        ({"approval": {"quorum": 2}}, "needs 2 approvers"),
    ],
)
def test_invalid_rule_is_rejected_with_specific_error(rule, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        build_policy(rule)


def test_canary_gets_tenth_of_2000_threads_with_stable_assignment():
    policy = build_policy({"channel": "a", "canary": {"channel": "b", "traffic_ratio": 0.1}})

    def list_primary_channels(key_prefix):
        return [plan_chains(policy, envelope_id=f"{key_prefix}{n}", thread_id=f"t{n}")[0][0][0] for n in range(2000)]

    channels = list_primary_channels("first")
    assert 160 <= channels.count("b") <= 240
    assert list_primary_channels("second") == channels


def test_target_user_resolves_addresses_preferences_and_opt_outs():
    policy = build_policy({"match": {"intent": "b"}, "channel": "b"})
    assert plan_chains(policy, target_user="eve") == [[("b", "eve-b"), ("a", "eve-a")]]
    assert plan_chains(policy, target_user="team", intent="b") == [[("b", "eve-b")], [("a", "max-a")]]
    assert plan_chains(policy, target_user="team", intent="ads") == [[("a", "max-a")]]
    with pytest.raises(Forbidden, match="max has opted out of b"):
        plan_chains(policy, channel="b", to="MAX-b")


def test_fallback_reaches_same_recipient():
    policy = build_policy({"channel": "a", "fallback": ["b"]})
    assert plan_chains(policy, to="eve-a") == [[("a", "eve-a"), ("b", "eve-b")]]
    assert plan_chains(policy, to="unlisted") == [[("a", "unlisted"), ("b", "unlisted")]]
    assert plan_chains(policy, target_user="ada") == [[("a", "ada-a")]]


@pytest.mark.parametrize(
    ("now", "quiet_hours", "expected_end"),
    [
        ("2023-03-25T23:00+01:00", "22:00-07:00", "2023-03-26T07:00+02:00"),
        ("2023-10-28T23:00+02:00", "22:00-07:00", "2023-10-29T07:00+01:00"),
        ("2023-03-26T01:00+01:00", "22:00-02:30", "2023-03-26T03:00+02:00"),
        ("2023-10-29T02:10+01:00", "22:00-02:30", "2023-10-29T02:30+01:00"),
        ("2023-07-01T12:00+02:00", "22:00-07:00", None),
    ],
)
def test_quiet_hours_end_follows_local_time_across_dst_changes(now, quiet_hours, expected_end):
    person = Contact(timezone="Europe/Berlin", quiet_hours=quiet_hours)
    end = person.get_quiet_hours_end(datetime.fromisoformat(now).timestamp())
    assert end == (expected_end and pytest.approx(datetime.fromisoformat(expected_end).timestamp(), abs=0.1))


@pytest.mark.parametrize(
    "fields",
    [
        {"payload": {"amount": 101}},
        {"payload": {"amount": "1,000 EUR"}},
        {"payload": {"amount": 101}, "channel": "b"},
        {"steps": [{"payload": {}}, {"payload": {"amount": "{{ steps.0.response.sum }}"}}]},
        {"steps": [{"payload": {}, "compensate": {"payload": {"amount": 101}}}]},
    ],
)
def test_approval_rule_applies_to_every_request_form(fields):
    policy = build_policy({"channel": "a"}, {"match": {"payload.amount": {"gt": 100}}, "approval": True})
    plan = build_plan(policy, **fields)
    assert plan.approval_step_count == 1
    assert (plan.steps[0].expect.type, plan.steps[0].recipients[0].person) == ("approval", "ada")
    assert not plan.is_single_message
    assert build_plan(policy, payload={"amount": 100}).approval_step_count == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"channel": "b"},
        {"intent": "b"},
        {"to": "x@other.example"},
        {"to": "x@other.example,y@example.com"},
        {"to": "https://other.example/.example.com/hooks/1"},
        {"to": "https://api.example.com/hooks/../admin"},
        {"target_user": "eve"},
        {"steps": [{"payload": {}, "channel": "b"}]},
        {"steps": [{"payload": {}, "compensate": {"payload": {}, "to": "x@other.example"}}]},
        {"agent_id": "reach:system"},
    ],
)
def test_forbidden_channel_or_recipient_is_rejected(fields):
    agent = {"channels": ["a", "c"], "recipients": ["*@example.com", "https://*.example.com/hooks/*"]}
    policy = build_policy({"match": {"intent": "b"}, "channel": "b"}, agent=agent)
    assert len(plan_chains(policy, to=["y@example.com", "https://api.example.com/hooks/1?a=b"])) == 2
    with pytest.raises(Forbidden):
        plan_chains(policy, **fields)


def test_capped_priority_does_not_match_p0_rule_and_only_rule_raises_it():
    rules = {"match": {"intent": "fire"}, "priority": "P0"}, {"match": {"priority": "P0"}, "channel": "a"}
    policy = build_policy(*rules, agent={"max_priority": "P2"})
    plan = build_plan(policy, priority="P0")
    assert (plan.envelope.priority, plan.list_channels()) == ("P2", ["c"])
    assert plan.notes == ["the priority is P2, not P0: it is this agent's highest"]
    assert build_plan(policy, intent="fire").envelope.priority == "P0"


@pytest.mark.parametrize(
    ("intent", "expected_channel", "expected_reason"),
    [
        ("a", "a", "chosen by the router"),
        ("b", "c", "may not use"),
        ("z", "c", "is no channel"),
        ("crash", "c", "raised ZeroDivisionError"),
        ("hang", "c", "no answer within 1 s"),
    ],
)
def test_router_callable_selects_channel_or_falls_back_to_default(intent, expected_channel, expected_reason):
    agent = {"channels": ["a", "c"], "max_priority": "P1"}
    router = {"callable": f"{__name__}:route_by_intent", "timeout": "1s"}
    container = Container(build_config(agent=agent, router=router), None)
    container.control_log._is_loaded, started_at = True, time.monotonic()
    planner = asyncio.run(container.planning.create_planner(build_request(intent=intent)))
    assert time.monotonic() - started_at < 10
    plan = planner.build_plan()
    assert (plan.list_channels(), plan.is_static) == ([expected_channel], False)
    assert expected_reason in plan.steps[0].recipients[0].targets[0].reason
    assert plan.envelope.priority == ("P1" if intent == "a" else "P2")
