"""Generated requests, receiver responses and signals, against the real stack."""

import json
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from hypothesis import strategies as st
from support.bad_input import assert_no_task_failures, build_auth_header, generate_examples
from support.helpers import (
    TIMEOUT_SECONDS,
    get_receiver_calls,
    http_client,
    make_unique_id,
    map_in_parallel,
    post_callback,
    run_with_temporal_client,
)
from temporalio.service import RPCError

from agent_reach.core import names, search_attributes
from agent_reach.testing.waiting import wait_until

ESCALATED = {"dead", "unknown", "stuck"}
STOPPED = {"cancelled", "dropped", "expired", "compensated"}
DECIDED = {"answered", "approved", "rejected"}
FINAL = {"delivered"} | DECIDED | STOPPED
# The timeline events that may follow each event of one delivery. A replay or a later run begins with `routing`.
NEXT_EVENT = {
    None: {"routing"},
    "routing": {"sending", "delivered", "routing"},
    "sending": {"delivered", "failed"},
    "failed": {"retrying", "routing", "delivered"},
    "retrying": {"sending", "delivered", "routing"},
    "delivered": {"waiting", "routing"},
    "waiting": {"routing"},
}
IN_PROGRESS = {"pending", "routing", "sending", "failed", "retrying"}
# The allowed transitions of the status search attribute, which is upserted before each wait and at the end.
NEXT_STATUS = {
    **dict.fromkeys(IN_PROGRESS | ESCALATED, IN_PROGRESS | ESCALATED | FINAL | {"waiting", "compensating"}),
    "waiting": DECIDED | STOPPED | {"compensating"},
    "compensating": STOPPED | ESCALATED,
    **{status: set() for status in FINAL},
}

unusual_text = st.sampled_from(["", "a", "yes", "\0", "长 🧾", "{{ x }}", "rejected", "x" * 3000])
any_json = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, -1, 2**64, 10**40, 1e308]) | unusual_text,
    lambda inner: st.lists(inner, max_size=2)
    | st.dictionaries(st.sampled_from(["id", "type", "data", "token", "event", "lanes"]), inner, max_size=3),
    max_leaves=4,
)
receiver_responses = st.lists(
    st.sampled_from([200, 400, 409, 500, 502, 302, {"reset": True}, {"delay": 0.1}])
    | st.just({"status": 429, "headers": {"retry-after": "0.01"}})
    | st.fixed_dictionaries({"json": any_json}),
    max_size=5,
)
payloads = st.fixed_dictionaries({"answers": receiver_responses}, optional={"text": any_json})
timeouts = st.sampled_from(["1h", "1h", "300ms", "1ms"])


def build_expect_strategy(expect_type, optional=None, **fixed):
    required = {name: st.just(value) for name, value in fixed.items()}
    return st.fixed_dictionaries({"type": st.just(expect_type), "timeout": timeouts, **required}, optional=optional)


expects = st.one_of(
    build_expect_strategy("callback"),
    build_expect_strategy("ack"),
    build_expect_strategy("answer", approvers=["ada"], choices=["yes", "no"]),
    build_expect_strategy("approval", {"remind_every": st.just("20m")}, approvers=["ada"]),
    build_expect_strategy("approval", approvers=["ada", "ben"], quorum=2),
    build_expect_strategy("approval", approvers=["ada"], escalate=[{"after": "100ms", "approvers": "ben"}]),
)
channels = st.sampled_from(["hook", "once"])
reference = st.just({"id": "{{ steps.0.response.id }}"})
steps = st.fixed_dictionaries(
    {"payload": payloads},
    optional={
        "channel": channels,
        "expect": expects,
        "retry": st.sampled_from([[], [0]]),
        "compensate": st.fixed_dictionaries({"payload": payloads | reference}),
    },
)
common_fields = {
    "thread_id": st.sampled_from(["a", "b"]),
    "priority": st.sampled_from(["P0", "P3"]),
    "intent": st.sampled_from(["fallback", "timed"]),
    "send_at": st.sampled_from([-1e9, 0.2]),
    "expires_at": st.sampled_from([0.3, 2e9]),
}
requests = st.one_of(
    st.fixed_dictionaries({"payload": payloads}, optional=common_fields | {"channel": channels}),
    st.fixed_dictionaries({"payload": payloads, "to": st.just(["x", "y"])}, optional=common_fields),
    st.fixed_dictionaries({"payload": payloads, "expect": expects}, optional=common_fields | {"channel": channels}),
    st.fixed_dictionaries(
        {"steps": st.lists(steps, min_size=1, max_size=3)},
        optional=common_fields | {"on_failure": st.just("escalate")},
    ),
)
ACTIONS = ["approve", "reject", "answer", "ack", "replay", "compensate", "drop", "mark_delivered"]
SIGNALS = [names.DECISION, names.CALLBACK, names.SEND_PERMIT, names.CHANNEL_PERMIT, names.REISSUE_LINKS, "no_such"]
operations = st.one_of(
    st.tuples(st.sampled_from(["wait_until_settled", "replay_if_escalated", "replay_if_escalated", "cancel_request"])),
    st.tuples(st.just("answer_questions"), st.sampled_from(["yes", "no"])),
    st.tuples(st.just("submit_decision"), st.sampled_from(ACTIONS), st.sampled_from(["ada", "ben"])),
    st.tuples(st.just("post_reply"), any_json),
    st.tuples(st.just("send_callback"), channels, st.sampled_from(["ok", "rejected"])),
    st.tuples(st.just("send_invalid_signal"), st.sampled_from(SIGNALS), st.lists(any_json, max_size=2)),
)


class Scenario:
    """One generated request. `operations` names the methods that are applied to it."""

    def __init__(self, stack, receiver, request, thread_suffix):
        self.stack, self.receiver, self.key, self.views = stack, receiver, make_unique_id(), []
        self.request = request = request | {"envelope_id": self.key}
        for name in request.keys() & {"send_at", "expires_at"}:
            request[name] = (datetime.now(UTC) + timedelta(seconds=request[name])).isoformat()
        if "thread_id" in request:
            request["thread_id"] += thread_suffix
        self.approved_by = set()
        assert self.call_api("POST", "/v1/reach", "bot", json=request).status_code == 200

    def call_api(self, method, path, caller_name, **options):
        response = http_client.request(
            method, self.stack.url + path, headers=build_auth_header(self.stack, caller_name), **options
        )
        assert response.status_code < 500, response.text
        return response

    def record_view(self, wait=0):
        self.views.append(self.call_api("GET", f"/v1/reach/{self.key}", "bot", params={"wait": wait}).json())
        return self.views[-1]

    def wait_until_settled(self):
        return self.record_view(wait=1)

    def cancel_request(self):
        self.call_api("POST", f"/v1/reach/{self.key}/cancel", "bot")

    def submit_decision(self, action, caller_name):
        body = {"action": action, "answer": "yes" if action == "answer" else None}
        if action != "replay" or not self.record_view()["closed"]:  # that would be a new request
            is_accepted = self.call_api("POST", f"/v1/reach/{self.key}/decision", caller_name, json=body).is_success
            self.approved_by |= {caller_name} if is_accepted and action == "approve" else set()

    def replay_if_escalated(self):
        if self.wait_until_settled()["help"]:
            self.submit_decision("replay", "ada")
            self.submit_decision("replay", "ben")

    def answer_questions(self, choice):
        for question in (step["question"] for step in self.wait_until_settled()["steps"] if step["question"]):
            if question["type"] == "callback":
                self.post_reply({"type": "ok" if choice == "yes" else "rejected", "data": make_unique_id()})
            for caller_name in question["approvers"]:
                action = "approve" if choice == "yes" else "reject"
                self.submit_decision(action if question["type"] == "approval" else question["type"], caller_name)

    def post_reply(self, data):
        for call in get_receiver_calls(self.receiver, self.key)[-1:]:
            assert http_client.post(call.json["reach"]["reply_url"], content=json.dumps(data)).status_code == 200

    def send_callback(self, channel, callback_type):
        body = {"envelope_id": self.key, "type": callback_type}
        assert post_callback(self.stack, channel, self.receiver.secrets, body).status_code in (200, 404)

    def send_invalid_signal(self, name, args):
        try:
            run_with_temporal_client(
                self.stack, lambda client: client.get_workflow_handle(self.key).signal(name, args=args)
            )
        except RPCError as error:
            assert "already completed" in error.message

    def settle_and_close(self):
        """The request must close, or wait for a person or a receiver. Then a cancel and a drop must close it."""

        def is_settled():
            view = self.record_view(wait=1)
            return view["closed"] or view["status"] == "waiting" or view["help"] and view["status"] in ESCALATED

        def drop_if_escalated():
            if (view := self.record_view(wait=1))["help"]:
                self.submit_decision("drop", "ada")
            return view["closed"]

        def is_status_indexed():
            handle = run_with_temporal_client(
                self.stack, lambda client: client.get_workflow_handle(self.key).describe()
            )
            return handle.search_attributes[search_attributes.STATUS] == [self.record_view()["status"]]

        wait_until(is_settled, TIMEOUT_SECONDS)
        wait_until(is_status_indexed, TIMEOUT_SECONDS)
        self.cancel_request()
        wait_until(drop_if_escalated, TIMEOUT_SECONDS)
        call_count = len(get_receiver_calls(self.receiver, self.key))
        for operation in (
            self.cancel_request,
            lambda: self.submit_decision("approve", "ada"),
            lambda: self.post_reply("too late"),
        ):
            operation()
        self.record_view()
        assert len(get_receiver_calls(self.receiver, self.key)) == call_count

    def assert_invariants(self, history):
        final = self.views[-1]
        assert final["status"] in FINAL and all(view == final for view in self.views if view["closed"])
        self.assert_status_transitions(history)
        if len(self.request.get("to", [])) < 2:
            self.assert_delivery_transitions(final["timeline"])
        for step in final["steps"]:
            if (question := step["question"]) and question["outcome"] == "approved":
                assert len(self.approved_by & {*question["approvers"]}) >= question["quorum"]
        accepted = [call for call in get_receiver_calls(self.receiver, self.key) if call.status == 200]
        is_confirmed = any(marker in str(final["timeline"]) for marker in ("confirmed by", "its answer shows"))
        assert accepted or is_confirmed or final["status"] != "delivered"

    def assert_status_transitions(self, history):
        upserts = (event.upsert_workflow_search_attributes_event_attributes for event in history)
        fields = (upsert.search_attributes.indexed_fields for upsert in upserts)
        statuses = [json.loads(f[search_attributes.STATUS].data)[0] for f in fields if search_attributes.STATUS in f]
        assert statuses[-1] == self.views[-1]["status"]
        expect = self.request.get("expect", {})
        may_send_again = "steps" in self.request or expect.get("type") == "approval" or "intent" in self.request
        for before, after in pairwise(statuses):
            # A saga's next step, a further approver or a timed fallback starts a new delivery.
            is_new_delivery = may_send_again and before in ("waiting", "delivered") and after in NEXT_STATUS["pending"]
            assert after in NEXT_STATUS[before] or is_new_delivery, statuses

    def assert_delivery_transitions(self, timeline):
        if "approval" in json.dumps(self.request):
            return  # the deliveries to several approvers share a channel, and the timeline does not distinguish them
        last_events = {}
        for entry in timeline:
            if entry["channel"] and entry["event"] in NEXT_EVENT:
                delivery = entry["channel"], entry["step"]
                assert entry["event"] in NEXT_EVENT[last_events.get(delivery)], timeline
                last_events[delivery] = entry["event"]


def test_requests_follow_state_machine_and_close_or_wait_for_person(stack, receiver):
    thread_suffix = make_unique_id("-thread")

    def run_scenario(script):
        try:
            scenario = Scenario(stack, receiver, script[0], thread_suffix)
            for name, *args in script[1]:
                getattr(scenario, name)(*args)
                scenario.record_view()
            scenario.settle_and_close()
            scenario.assert_invariants(*assert_no_task_failures(stack, scenario.key))
        except AssertionError as error:
            error.add_note(f"The request and the operations: {script!r:.3000}")
            raise
        return scenario

    scenarios = map_in_parallel(
        run_scenario, generate_examples(40, st.tuples(requests, st.lists(operations, min_size=1, max_size=6)))
    )
    thread_ids = {scenario.request["thread_id"] for scenario in scenarios if "thread_id" in scenario.request}
    assert_no_task_failures(stack, *(f"reach:thread:bot:{thread_id}" for thread_id in thread_ids))
    assert not receiver.violations
