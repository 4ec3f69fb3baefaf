"""Schemathesis on every route of the OpenAPI document, with valid and invalid bodies."""

import json

import pytest
import schemathesis
from hypothesis import strategies as st
from schemathesis import DataGenerationMethod
from support.bad_input import ROUTES, build_auth_header, generate_examples, get_delivery_metadata, make_forwarded_header
from support.helpers import TIMEOUT_SECONDS, make_unique_id

from agent_reach.core.signing import build_signed_headers
from agent_reach.gateway.app import create_app
from agent_reach.gateway.openapi.documents import build_openapi_document

SCHEMA = schemathesis.from_dict(build_openapi_document(create_app(None)))
OPERATIONS = {f"{method.upper()} {path}": SCHEMA[path][method] for path in SCHEMA for method in SCHEMA[path]}


@pytest.fixture(scope="module")
def existing_parameters(stack, receiver):
    """Path parameters that refer to existing resources, so that generated calls get past the lookup."""
    key = make_unique_id()
    stack.client().send({"answers": [400]}, key=key, thread_id=key).wait(TIMEOUT_SECONDS)
    token = get_delivery_metadata(receiver, key)["reply_url"].rpartition("/")[2]
    yield {"key": key, "thread_id": key, "token": token, "name": "hook"}
    ada = stack.client("ada")
    ada.call("POST", "rules", "reset", body={"version": ada.call("GET", "rules")["version"]})


def test_openapi_document_covers_all_api_routes():
    assert {route for route in ROUTES if " /v1/" in route} - OPERATIONS.keys() == {
        "GET /v1/socket",
        "GET /v1/callbacks/{name}",  # a provider's URL verification, in its own protocol
    }


def test_error_schema_has_optional_reason():
    error_schema = SCHEMA.raw_schema["components"]["schemas"]["Error"]
    assert error_schema["properties"]["reason"] == {"type": "string"}
    assert error_schema["required"] == ["error", "detail"]


@pytest.mark.parametrize("route", OPERATIONS)
def test_generated_calls_get_responses_that_match_openapi_document(stack, receiver, existing_parameters, route):
    operation = OPERATIONS[route]
    has_input = operation.body or operation.query or operation.path_parameters
    generation_methods = DataGenerationMethod if has_input else [DataGenerationMethod.positive]
    cases = st.one_of(*(operation.as_strategy(data_generation_method=method) for method in generation_methods))
    caller_name = "bot" if route == "POST /v1/reach" or "/tools/" in route or "/tokens" in route else "ada"
    for case, uses_existing in generate_examples(6, st.tuples(cases, st.booleans())):
        if "://" in str(case.body):
            continue  # the stack would connect to that URL
        if uses_existing and case.path_parameters:
            case.path_parameters = {name: existing_parameters[name] for name in case.path_parameters}
        if "wait" in (case.query or {}):
            case.query["wait"] = f"{case.query['wait']}e-400"
        if route.endswith(("/ask", "/request_approval")) and isinstance(case.body, dict):
            case.body["timeout"] = "1ms"  # or the call would wait for a person
        headers = make_forwarded_header() | build_auth_header(stack, caller_name)
        if "callbacks" in route:
            body = case.as_requests_kwargs(stack.url).get("json")
            headers |= build_signed_headers(receiver.secrets, make_unique_id(), json.dumps(body).encode())
        case.validate_response(case.call(stack.url, headers=headers, timeout=TIMEOUT_SECONDS))
