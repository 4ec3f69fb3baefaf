import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import tool
from langchain.tools import format_tool_to_openai_function
from support.examples import EXAMPLES_DIRECTORY, load_example

from agent_reach import AsyncReach, ConfigError
from agent_reach.starter.langchain import gated, langchain_tools
from agent_reach.starter.tools import Tools, openai_functions, turn


def call_tool(tools, function, **arguments):
    return json.loads(tools.dispatch({"name": function, "arguments": json.dumps(arguments)})["content"])


def get_key(message):
    return message["reach"]["envelope_id"]


def test_retried_turn_is_deduplicated_and_next_turn_sends_again(reach, wait_for_messages, unique_id):
    for turn_id, text in [(1, "Ping"), (1, "Ping"), (1, "Pong"), (2, "Ping")]:
        with turn(unique_id, turn_id):
            call_tool(Tools(reach), "notify", text=text, title=None)
    assert [message["payload"]["text"] for message in wait_for_messages(unique_id, 3)] == ["Ping", "Pong", "Ping"]


def test_identical_calls_of_two_agents_get_distinct_keys(stack, unique_id):
    with turn(unique_id, 1):
        handles = [
            call_tool(Tools(stack.client(agent)), "notify", text="Hi")["handle"] for agent in ("bot", "other") * 2
        ]
    assert handles[0] != handles[1]
    assert handles[:2] == handles[2:]


def test_call_outside_turn_raises_config_error(reach):
    with pytest.raises(ConfigError, match="with turn"):
        call_tool(Tools(reach), "notify", text="Hi")


@pytest.mark.parametrize(
    ("function", "arguments", "expected_error"),
    [
        ("notify", '{"text": "Hi"', "not valid JSON"),
        ("notify", '{"text": "Hi", "to": "someone@example.com"}', "unknown key 'to'"),
        ("notify", "{}", "text: is required"),
        ("notfy", "{}", "did you mean 'notify'"),
        ("check_request", '{"handle": "refund-42"}', "must come from an earlier result"),
    ],
)
def test_invalid_call_returns_error_to_model(reach, unique_id, function, arguments, expected_error):
    with turn(unique_id, 1):
        message = Tools(reach).dispatch({"name": function, "arguments": arguments})
    assert expected_error in json.loads(message["content"])["error"]


async def test_async_client_gets_handle_and_expired_request_is_not_approved(stack, unique_id):
    async with AsyncReach(stack.url, api_key=stack.get_key()) as reach:
        with turn(unique_id, 1):
            question_result = await Tools(reach, wait=0, timeout="200ms").execute_tool(
                "request_approval", {"text": "Go?"}
            )
        assert not question_result.approved
        check_result = await Tools(reach).execute_tool("check_request", {"handle": question_result.handle})
    assert (check_result.status, check_result.done, check_result.approved) == ("expired", True, False)


def test_langchain_schemas_match_openai_functions(reach):
    def summarize_function(function):
        schema = function["parameters"]
        return function["name"], function["description"], [*schema["properties"]], schema["required"]

    langchain_functions = map(format_tool_to_openai_function, langchain_tools(Tools(reach)))
    assert list(map(summarize_function, langchain_functions)) == list(map(summarize_function, openai_functions()))


async def test_langchain_tool_runs_async_and_reports_bad_arguments(reach, unique_id):
    notify = langchain_tools(Tools(reach))[0]
    with turn(unique_id, 1):
        assert "must be P0" in await notify.arun({"text": "Hi", "priority": "high"})
        handle = json.loads(await notify.arun({"text": "Hi", "priority": "p1"}))["handle"]
    assert (await asyncio.to_thread(reach.status, handle, wait=30)).priority == "P1"


def test_gated_tool_needs_approval_per_execution_and_reuses_rejection(
    reach, wait_for_messages, decide_when_waiting, unique_id
):
    payments = []

    @tool
    def pay(account: str, amount: int = 5) -> str:
        """Pay."""
        payments.append((account, amount))
        return "paid"

    def run_agent():
        with turn(unique_id, 1):
            return [gated(Tools(reach), pay).run({"account": "A"}) for _ in range(3)]

    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_agent)
        [first_message] = wait_for_messages(unique_id)
        assert (first_message["payload"]["arguments"], payments) == ({"account": "A", "amount": 5}, [])
        decide_when_waiting(get_key(first_message), "approve")
        decide_when_waiting(get_key(wait_for_messages(unique_id, 2)[1]), "reject", comment="once is enough")
        rejection_message = "pay did not run; the approval was rejected: once is enough"
        assert future.result(60) == ["paid", rejection_message, rejection_message]
    assert payments == [("A", 5)]


@pytest.mark.parametrize(
    ("script", "thread_id", "decision", "expected_output"),
    [
        ("openai_functions.py", "shipping-7", {"action": "answer", "answer": "UPS"}, "They said: UPS\n"),
        ("langchain_agent.py", "support-9", {"action": "approve"}, "Refunded order 42\nDone.\n"),
    ],
)
def test_framework_examples_run(
    stack, wait_for_messages, decide_when_waiting, monkeypatch, capsys, script, thread_id, decision, expected_output
):
    monkeypatch.setenv("REACH_URL", stack.url)
    monkeypatch.setenv("REACH_API_KEY", stack.get_key())
    with ThreadPoolExecutor() as pool:
        future = pool.submit(load_example, EXAMPLES_DIRECTORY / "frameworks" / script)
        decide_when_waiting(get_key(wait_for_messages(thread_id)[0]), **decision)
        future.result(60)
    assert capsys.readouterr().out == expected_output


def test_mcp_serves_tools_and_returns_handle_after_wait(
    spawn_python, decide_when_waiting, wait_for_messages, unique_id
):
    with spawn_python("-m", "agent_reach", "mcp", "--wait", "500ms", "--thread", unique_id) as server:

        def exchange_line(line):
            print(line, file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        def call_rpc(request_id, method, **params):
            response = exchange_line(
                json.dumps({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})
            )
            assert response["id"] == request_id
            return response.get("result", response.get("error"))

        def call_mcp_tool(request_id, tool, metadata=None, **arguments):
            result = call_rpc(request_id, "tools/call", name=tool, arguments=arguments, _meta=metadata)
            return json.loads(result["content"][0]["text"])

        assert call_rpc(0, "initialize", protocolVersion="2024-11-05")["protocolVersion"] == "2024-11-05"
        print('{"jsonrpc": "2.0", "method": "notifications/initialized"}', file=server.stdin)
        assert call_rpc(1, "ping") == {}
        assert [tool["inputSchema"] for tool in call_rpc(2, "tools/list")["tools"]] == [
            function["parameters"] for function in openai_functions()
        ]
        assert exchange_line("{nonsense")["error"]["code"] == -32700
        assert call_rpc(3, "server/discover")["code"] == -32601
        assert call_rpc(4, "tools/call", name="shout")["code"] == -32602
        assert call_rpc(5, "tools/call", name="ask", arguments={})["isError"]

        question_result = call_mcp_tool(6, "ask", text="Which colour?")
        assert not question_result["done"]
        decide_when_waiting(question_result["handle"], "answer", answer="青")
        assert call_mcp_tool(7, "check_request", handle=question_result["handle"])["answer"] == "青"

        handles = [
            call_mcp_tool(request_id, "notify", metadata, text="Hi")["handle"]
            for request_id, metadata in enumerate([{"turn": 1}] * 2, 8)
        ]
        assert handles[0] == handles[1] != call_mcp_tool(10, "notify", text="Hi")["handle"]
        assert len(wait_for_messages(unique_id, 3)) == 3
        server.stdin.close()
        assert server.wait(30) == 0
