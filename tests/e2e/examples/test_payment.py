import asyncio
import json
import signal
import sqlite3
import sys
from contextlib import closing

import aiohttp
from support.examples import EXAMPLES_DIRECTORY, build_example_env, create_example_stack, load_example

from agent_reach import Reach
from agent_reach.core.signing import build_signed_headers
from agent_reach.devstack.ports import find_free_port
from agent_reach.devstack.process import Process

# Wraps the example's app, and kills its process at CRASH_POINT. It prints each request that it receives.
LEDGER_SCRIPT = """
import json, os, signal, sys
import sqlalchemy, uvicorn
sys.path.insert(0, sys.argv[1])
import ledger

def crash_if_at(point):
    if point == os.environ["CRASH_POINT"]:
        os.kill(os.getpid(), signal.SIGKILL)

sqlalchemy.event.listen(ledger.engine, "commit", lambda connection: crash_if_at("before commit"))

async def app(scope, receive, send):
    async def print_request():
        event = await receive()
        if os.environ["CRASH_POINT"]:
            delivery_id = dict(scope["headers"])[b"webhook-id"].decode()
            print(json.dumps([delivery_id, event["body"].decode()]), flush=True)
        return event

    async def send_response(event):
        crash_if_at("after commit")
        await send(event)

    await ledger.app(scope, print_request, send_response)

uvicorn.run(app, port=int(sys.argv[2]), lifespan="off", access_log=False)
"""


async def post_duplicates(url, secret, delivery_id, body, count):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=20)) as session:

        async def post_duplicate():
            headers = build_signed_headers([secret], delivery_id, body)
            async with session.post(url, data=body, headers=headers) as response:
                return response.status, await response.json()

        return await asyncio.gather(*(post_duplicate() for _ in range(count)))


def test_receiver_crashes_around_commit_and_1000_duplicates_leave_one_row(tmp_path):
    port, database = find_free_port(), tmp_path / "ledger.db"
    env = build_example_env(LEDGER_URL=f"http://127.0.0.1:{port}", LEDGER_DATABASE=f"sqlite:///{database}")
    command = [sys.executable, "-c", LEDGER_SCRIPT, str(EXAMPLES_DIRECTORY / "payment"), str(port)]
    payer = load_example("payment/payer.py")
    outbox = payer["open_outbox"](f"sqlite:///{tmp_path}/payer.db")
    ledger_process = Process("Agent B", command, tmp_path / "ledger.log", env | {"CRASH_POINT": "before commit"})

    def read_ledger_rows():
        with closing(sqlite3.connect(database)) as connection:
            return connection.execute("SELECT invoice, cents FROM ledger").fetchall()

    def restart_ledger(crash_point):
        ledger_process.env["CRASH_POINT"] = crash_point
        ledger_process.spawn()

    stack = create_example_stack("payment", env)
    with ledger_process, stack, Reach(stack.url, api_key=env["REACH_API_KEY"]) as reach:
        key = payer["record_payment"](outbox, "inv-7", 1200)
        outbox.flush(reach)
        assert (ledger_process.wait(60), read_ledger_rows()) == (-signal.SIGKILL, [])
        restart_ledger("after commit")
        assert (ledger_process.wait(60), read_ledger_rows()) == (-signal.SIGKILL, [("inv-7", 1200)])
        delivery_id, body = json.loads(ledger_process.read_output().splitlines()[-1])
        restart_ledger("")
        view = reach.status(key, wait=60)
        assert (view.status, view.response) == ("delivered", {"entry": 1})

        url, secret = f"{env['LEDGER_URL']}/pay", env["REACH_WEBHOOK_SECRET"]
        responses = asyncio.run(post_duplicates(url, secret, delivery_id, body.encode(), 1000))
        assert responses == [(200, {"entry": 1})] * 1000

        for cents in [1200] * 25 + [9999]:
            payer["record_payment"](outbox, "inv-7", cents)
        outbox.flush(reach)
        assert outbox.waiting() == []
        assert [row.request["payload"]["cents"] for row in outbox.parked()] == [9999]
        assert read_ledger_rows() == [("inv-7", 1200)]
