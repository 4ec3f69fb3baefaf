import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from agent_reach.core.signing import build_signed_headers, new_secret
from agent_reach.testing.receiver import Answer, MockReceiver

SECRET = new_secret()
BODY = b'{"payload": {"n": 1}}'


@pytest.fixture(scope="module")
def http_client():
    with httpx.Client() as client:
        yield client


@pytest.fixture
def mock_receiver():
    with MockReceiver(secrets=[SECRET]) as receiver:
        yield receiver


@pytest.fixture
def post_delivery(mock_receiver, http_client):
    def post_delivery(delivery_id, body=BODY):
        headers = build_signed_headers([SECRET], delivery_id, body)
        return http_client.post(f"{mock_receiver.url}/hook", content=body, headers=headers)

    return post_delivery


def test_scripted_answers_precede_respond_and_each_id_has_one_effect(mock_receiver, post_delivery):
    mock_receiver.script(500, Answer(429, headers={"Retry-After": "3"}))
    mock_receiver.respond = lambda call: {"echo": call.json["payload"]["n"]}
    responses = [post_delivery("a") for _ in range(4)]
    assert [response.status_code for response in responses] == [500, 429, 200, 200]
    assert [call.status for call in mock_receiver.calls] == [500, 429, 200, 200]
    assert responses[1].headers["retry-after"] == "3"
    assert responses[2].json() == {"echo": 1}
    assert mock_receiver.effects == [mock_receiver.calls[2]]
    [effect] = mock_receiver.effects
    assert (effect.path, effect.delivery_id, mock_receiver.violations) == ("/hook", "a", [])


@pytest.mark.parametrize(
    ("build_headers", "expected_message"),
    [
        (lambda: {}, "are required"),
        (lambda: build_signed_headers([new_secret()], "a", BODY), "no current secret"),
        (lambda: build_signed_headers([SECRET], "a", BODY, at=time.time() - 3600), "from now"),
        (lambda: build_signed_headers([SECRET], "a", BODY) | {"x-idempotency-key": "b"}, "must all equal"),
    ],
)
def test_contract_violation_is_rejected_and_recorded(mock_receiver, http_client, build_headers, expected_message):
    assert http_client.post(mock_receiver.url, content=BODY, headers=build_headers()).is_client_error
    [violation] = mock_receiver.violations
    assert expected_message in violation
    assert mock_receiver.effects == []


def test_duplicate_may_change_reply_url_but_not_payload(mock_receiver, post_delivery):
    def build_body(reply_url, number):
        return json.dumps({"reach": {"reply_url": reply_url}, "payload": {"n": number}}).encode()

    statuses = [post_delivery("a", build_body(*case)).status_code for case in [("x", 1), ("y", 1), ("x", 2)]]
    assert statuses == [200, 200, 422]
    assert len(mock_receiver.violations) == 1


def test_call_hangs_until_released(mock_receiver, post_delivery):
    mock_receiver.script(Answer(hang=True))
    with ThreadPoolExecutor() as pool:
        hanging_call = pool.submit(post_delivery, "slow")
        mock_receiver.wait_for(lambda call: call.delivery_id == "slow")
        assert post_delivery("quick").status_code == 200
        assert not hanging_call.done()
        mock_receiver.release()
        assert hanging_call.result().status_code == 200


def test_reset_breaks_connection(mock_receiver, post_delivery):
    mock_receiver.script(Answer(reset=True))
    with pytest.raises(httpx.TransportError):
        post_delivery("a")
    assert [call.status for call in mock_receiver.wait_for(1)] == [None]
    assert mock_receiver.effects == []


def test_wait_for_timeout_reports_call_count(mock_receiver, post_delivery):
    post_delivery("a")
    with pytest.raises(TimeoutError, match="2 calls; received 1"):
        mock_receiver.wait_for(2, timeout=0.01)


def test_receiver_without_secrets_accepts_any_request(http_client):
    with MockReceiver() as api:
        api.script(Answer(body=b"ok", headers={"Content-Type": "text/plain"}))
        assert http_client.get(f"{api.url}/token?app=7").text == "ok"
        http_client.put(api.url, content=b"not json")
    assert [(call.method, call.query) for call in api.effects] == [("GET", {"app": "7"}), ("PUT", {})]
    assert api.violations == []


def test_exception_in_respond_is_raised_on_exit(http_client):
    with pytest.raises(ZeroDivisionError), MockReceiver() as api:
        api.respond = lambda call: 1 // 0
        http_client.post(api.url)
