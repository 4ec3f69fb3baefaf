"""Each order is blocked in a different phase, so that killing the worker once interrupts every phase."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import uvicorn
from support.examples import build_example_env, create_example_stack, load_example

from agent_reach import Reach

# By path, and whether the request is a compensation.
PHASES_BY_REQUEST = {
    ("/stock", False): "reserve",
    ("/billing", False): "charge",
    ("/customers", False): "notify",
    ("/billing", True): "refund",
    ("/stock", True): "release",
}
# The order's options that cause the failure, and the phases that the order goes through.
SCENARIOS_BY_FAILING_STEP = {
    "reserve": ({"item": "unicorn"}, ["reserve"]),
    "approve": ({}, ["reserve", "approve", "release"]),
    "charge": ({"card": "expired"}, ["reserve", "approve", "charge", "release"]),
    "notify": ({"email": "nobody"}, ["reserve", "approve", "charge", "notify", "refund", "release"]),
    "nothing": ({}, ["reserve", "approve", "charge", "notify"]),
}
COMPENSATION_PHASES = {"reserve": "release", "charge": "refund"}
ORDERS = {
    f"{failing_step}-{blocked_phase}": (failing_step, blocked_phase)
    for failing_step, (_, phases) in SCENARIOS_BY_FAILING_STEP.items()
    for blocked_phase in phases
}


class BlockingShop:
    """Wraps the example's app. It handles an order's blocked phase, but withholds the response until the kill."""

    def __init__(self, app):
        self.app, self.blocked_keys, self.worker_killed = app, set(), threading.Event()
        self.phases_by_key = {key: [] for key in ORDERS}

    async def __call__(self, scope, receive, send):
        body = bytearray()

        async def record_body():
            event = await receive()
            body.extend(event.get("body", b""))
            return event

        async def send_after_kill(event):
            if event["type"] == "http.response.start":
                metadata = json.loads(body)["reach"]
                key, phase = metadata["envelope_id"], PHASES_BY_REQUEST[scope["path"], "compensates" in metadata]
                self.phases_by_key[key].append(phase)
                while phase == ORDERS[key][1] and not self.worker_killed.is_set():
                    self.blocked_keys.add(key)
                    await asyncio.sleep(0.05)
            await send(event)

        await self.app(scope, record_body, send_after_kill)


@contextmanager
def serve_in_thread(shop, listener):
    server = uvicorn.Server(uvicorn.Config(shop, lifespan="off", loop="asyncio", log_config=None))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield
    finally:
        shop.worker_killed.set()
        server.should_exit = True
        thread.join()


def test_failure_at_any_step_with_worker_kill_in_any_phase_leaves_no_rows(tmp_path, monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    env = build_example_env(SHOP_URL=url, SHOP_DATABASE=f"sqlite:///{tmp_path}/shop.db")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    example, build_steps = load_example("order_saga/shop.py"), load_example("order_saga/order.py")["build_steps"]
    shop, stack = BlockingShop(example["app"]), create_example_stack("order_saga", env)
    stack.rewrite_config({"channels": {"approvals": {"path": str(tmp_path / "approvals.jsonl")}}})

    def place_order(key):
        failing_step, blocked_phase = ORDERS[key]
        sent = agent.saga(build_steps(**SCENARIOS_BY_FAILING_STEP[failing_step][0]), key=key)
        if failing_step != "reserve":
            assert sent.wait(90).status == "waiting"
            if blocked_phase == "approve":
                shop.blocked_keys.add(key)
                shop.worker_killed.wait()
            manager.decide(key, "reject" if failing_step == "approve" else "approve")
        # A decision is accepted before the worker has acted on it.
        deadline = time.monotonic() + 90
        while (status := sent.wait(90).status) == "waiting" and time.monotonic() < deadline:
            time.sleep(0.05)
        if status == "unknown":
            # The kill left the notice's outcome unknown, and it has no compensation, so an operator decides.
            assert key == "notify-notify"
            manager.decide(key, "compensate")
        return sent.wait(90, until_closed=True).status

    with (
        stack,
        Reach(stack.url, api_key=env["REACH_API_KEY"]) as agent,
        Reach(stack.url, api_key=env["MANAGER_KEY"]) as manager,
        ThreadPoolExecutor(len(ORDERS)) as pool,
        serve_in_thread(shop, listener),
    ):
        futures = {key: pool.submit(place_order, key) for key in ORDERS}
        deadline = time.monotonic() + 60
        while unblocked_keys := ORDERS.keys() - shop.blocked_keys:
            finished = {key: future.result() for key, future in futures.items() if future.done()}
            assert not finished and time.monotonic() < deadline, (finished, unblocked_keys)
            time.sleep(0.02)
        assert {"notify-notify", "notify-charge"} <= set(example["list_orders_by_table"]()["charges"])
        stack.workers[0].kill()
        shop.worker_killed.set()
        stack.workers[0].start()
        statuses = {key: future.result() for key, future in futures.items()}

    completed_keys = sorted(key for key, (failing_step, _) in ORDERS.items() if failing_step == "nothing")
    keys_by_table = {table: sorted(keys) for table, keys in example["list_orders_by_table"]().items()}
    assert keys_by_table == {"reservations": completed_keys, "charges": completed_keys, "notices": completed_keys}
    assert statuses == {key: "delivered" if key in completed_keys else "compensated" for key in ORDERS}
    for key, (failing_step, blocked_phase) in ORDERS.items():
        phases = [phase for phase in SCENARIOS_BY_FAILING_STEP[failing_step][1] if phase != "approve"]
        if failing_step == blocked_phase and blocked_phase in COMPENSATION_PHASES:
            # The kill lost the step's rejection, so the step is compensated too. The inbox skips that.
            phases.insert(phases.index(blocked_phase) + 1, COMPENSATION_PHASES[blocked_phase])
        assert list(dict.fromkeys(shop.phases_by_key[key])) == phases
        assert blocked_phase == "approve" or shop.phases_by_key[key].count(blocked_phase) > 1
