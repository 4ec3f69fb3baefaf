"""The OpenAPI documents, and event pushes to a fake Dify server."""

import json

import pytest
import schemathesis
from openapi_spec_validator import openapi_v30_spec_validator

from agent_reach.activities.delivery.dify_push import DifyConversation, push_to_dify
from agent_reach.core.config_file import load_config
from agent_reach.core.threads import Event
from agent_reach.gateway.openapi.operations import CONTRACTS
from agent_reach.services.container import Container
from agent_reach.testing.receiver import Answer
from agent_reach.testing.waiting import wait_until


def test_openapi_document_is_valid_and_every_contract_has_route(http):
    document = http.get("/openapi.json").json()
    openapi_v30_spec_validator.validate(document)
    routes = {f"{method.upper()} {path}" for path, methods in document["paths"].items() for method in methods}
    assert routes >= set(CONTRACTS)


def test_responses_conform_to_openapi_document(stack, http, unique_id):
    schema = schemathesis.from_dict(http.get("/openapi.json").json(), base_url=stack.url)

    def call_and_validate(method, path, caller_name="bot", **case_arguments):
        case = schema[path][method].make_case(**case_arguments)
        response = case.call(headers={"Authorization": f"Bearer {stack.get_key(caller_name)}"}, timeout=60)
        case.validate_response(response)
        return response.status_code

    key_path = {"path_parameters": {"key": unique_id}}
    approval_request = {
        "envelope_id": unique_id,
        "thread_id": unique_id,
        "payload": {"text": "Go?"},
        "expect": {"type": "approval"},
    }
    assert call_and_validate("GET", "/v1/reach/{key}", **key_path) == 404
    assert call_and_validate("POST", "/v1/reach", body=approval_request) == 200
    assert call_and_validate("GET", "/v1/reach/{key}", query={"wait": 30}, **key_path) == 200
    assert call_and_validate("POST", "/v1/reach/{key}/decision", "ada", body={"action": "approve"}, **key_path) == 200
    assert call_and_validate("GET", "/v1/reach/{key}", query={"wait": 30, "until": "closed"}, **key_path) == 200
    assert call_and_validate("GET", "/v1/threads/{thread_id}/events", path_parameters={"thread_id": unique_id}) == 200
    for route in CONTRACTS:
        if route.startswith("GET") and "{" not in route:
            assert call_and_validate(*route.split(), "ada") == 200


def test_flat_document_uses_only_features_that_dify_and_coze_import(stack, http):
    document = http.get("/openapi-flat.json").json()
    openapi_v30_spec_validator.validate(document)
    assert document["servers"] == [{"url": stack.url}]
    assert document["info"]["description"]
    assert not [keyword for keyword in ("$ref", "anyOf", "allOf", "oneOf") if f'"{keyword}"' in json.dumps(document)]
    assert len(document["paths"]) == 4
    for path in document["paths"].values():
        operation = path["post"]
        assert operation["operationId"] and operation["summary"] and "parameters" not in operation
        assert list(operation["responses"]) == ["200"]
        for message in (operation["requestBody"], operation["responses"]["200"]):
            schema = message["content"]["application/json"]["schema"]
            assert schema["type"] == "object"
            assert {field["type"] for field in schema["properties"].values()} <= {"string", "boolean"}


def test_tool_route_ignores_nulls_deduplicates_retries_and_declares_all_fields(http, wait_for_messages, unique_id):
    operation = http.get("/openapi-flat.json").json()["paths"]["/v1/tools/notify"]["post"]
    body = dict.fromkeys(operation["requestBody"]["content"]["application/json"]["schema"]["properties"])
    body |= {"text": "Hi", "channel": "", "conversation_id": unique_id}
    results = [http.post("/v1/tools/notify", json=body | {"turn": turn}).json() for turn in (0, "0", 1)]
    assert results[0]["handle"] == results[1]["handle"] != results[2]["handle"]
    assert len(wait_for_messages(unique_id, 2)) == 2
    assert [*results[0]] == [*operation["responses"]["200"]["content"]["application/json"]["schema"]["properties"]]
    assert "turn: is required" in http.post("/v1/tools/notify", json=body).json()["detail"]


@pytest.fixture
def ask_and_answer(stack, decide_when_waiting):
    def run_exchange(conversation, turn, answer, user=None):
        body = {"text": "Which?", "choices": "a | b", "conversation_id": conversation, "turn": turn}
        result = stack.client("dify").call("POST", "tools", "ask", body=body | {"user": user})
        assert not result["done"]
        decide_when_waiting(result["handle"], "answer", answer=answer)

    return run_exchange


def get_pushes(dify, conversation):
    return [call for call in dify.calls if call.json["conversation_id"] == conversation]


def extract_answer(call):
    return json.loads(call.json["query"].removeprefix("[Agent-Reach event] "))["data"]["answer"]


def test_answer_is_pushed_as_dify_user_message_after_503(stack, dify, ask_and_answer, unique_id):
    dify.script(503)
    ask_and_answer(unique_id, 1, "a", user="u:7")
    rejected_push, accepted_push = wait_until(lambda: len(calls := get_pushes(dify, unique_id)) == 2 and calls, 60)
    assert (rejected_push.status, accepted_push.status, accepted_push.path) == (503, 200, "/v1/chat-messages")
    assert accepted_push.headers["authorization"] == "Bearer app-dify-secret-key"
    assert (accepted_push.json["user"], accepted_push.json["response_mode"]) == ("u:7", "streaming")
    assert extract_answer(accepted_push) == "a"
    assert "app-dify-secret-key" not in stack.read_logs()


@pytest.mark.parametrize(
    "failure",
    [Answer(reset=True), Answer(404), Answer(400, {"code": "conversation_completed"})],
    ids=["unknown", "no conversation", "ended"],
)
def test_unknown_or_permanently_failed_push_is_left_for_polling(stack, dify, ask_and_answer, unique_id, failure):
    dify.script(failure)
    ask_and_answer(unique_id, 1, "a")
    wait_until(lambda: get_pushes(dify, unique_id), 60)
    ask_and_answer(unique_id, 2, "b")
    wait_until(lambda: len(get_pushes(dify, unique_id)) >= 2, 60)
    assert [(call.json["user"], extract_answer(call)) for call in get_pushes(dify, unique_id)] == [
        ("everyone", "a"),
        ("everyone", "b"),
    ]
    assert stack.client("dify").events(unique_id).events[0].data["answer"] == "a"


async def test_push_retried_by_another_worker_is_not_resent(stack, dify, unique_id):
    config, event = load_config(stack.config_path), Event("event", "answered", unique_id)
    container = await Container.open(config)
    conversation = DifyConversation(config.agents["dify"].dify, "u", unique_id)
    outcomes = [
        await push_to_dify(container.live_config.http, container.redis, conversation, event, 30) for _ in range(2)
    ]
    await container.close()
    assert [outcome.code for outcome in outcomes] == ["http_200", "dify_unknown"]
    assert len(get_pushes(dify, unique_id)) == 1
