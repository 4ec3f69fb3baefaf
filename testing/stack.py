"""A complete Agent-Reach deployment in real processes, for tests."""

import json
import os
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

from .. import Reach
from ..core.signing import new_secret
from ..devstack.data_directory import write_private_file
from ..devstack.keys import generate_key
from ..devstack.ports import LOOPBACK, find_free_port
from ..devstack.process import Process, start_processes, stop_processes
from ..devstack.services import CLI_COMMAND, GatewayProcess, WorkerProcess
from .servers import RedisServer, TemporalServer


def merge_config(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` merged in recursively. A value of None removes a key that `base` has."""
    result = dict(base)
    for name, change in changes.items():
        if change is None and name in result:
            del result[name]
        elif isinstance(change, Mapping) and isinstance(result.get(name), Mapping):
            result[name] = merge_config(result[name], change)
        else:
            result[name] = change
    return result


class Stack:
    """A context manager that runs Temporal, Redis, and the given numbers of `workers` and `gateways`.

    `config` is merged over a base that has the servers, the keys, the agents `bot` and `other`, and the operators
    `ada` and `ben`; `{"people": {"ben": None}}` removes one. Every Agent-Reach process gets the variables `env`.
    `ui` adds the Temporal UI, at `temporal.ui_url`.
    """

    active_stacks: ClassVar[list["Stack"]] = []  # the report of a failed test includes their logs

    def __init__(
        self,
        config: Mapping[str, Any],
        workers: int = 1,
        gateways: int = 1,
        *,
        env: Mapping[str, str] | None = None,
        ui: bool = False,
    ) -> None:
        self._cleanup = ExitStack()
        self.directory = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="reach-stack-")))
        self.config_path = self.directory / "reach.yaml"
        self.env = dict(env or {})
        self.workers = [
            WorkerProcess(self.config_path, self.directory / f"worker-{index}.log", self.env)
            for index in range(workers)
        ]
        self.gateways = [
            GatewayProcess(self.config_path, find_free_port(), self.directory / f"gateway-{index}.log", self.env)
            for index in range(gateways)
        ]
        self.urls = [gateway.url for gateway in self.gateways]
        self.url = self.urls[0] if self.urls else f"http://{LOOPBACK}:{find_free_port()}"
        self.temporal = self._cleanup.push(TemporalServer(ui=ui, codec_url=f"{self.url}/codec" if ui else None))
        self.redis = self._cleanup.push(RedisServer())
        self._clients: dict[tuple[str, str | None], Reach] = {}
        self.config: dict[str, Any] = {
            "temporal": {"address": self.temporal.address, "ui_url": self.temporal.ui_url},
            "redis": {"url": self.redis.url},
            "public_url": self.url,
            "payload_keys": [generate_key("payload")],
            "link_keys": [generate_key("link")],
            "agents": {name: {"key": generate_key("agent"), "secrets": [new_secret()]} for name in ("bot", "other")},
            "people": {name: {"operator_key": generate_key("operator")} for name in ("ada", "ben")},
            "channels": {},
        }
        self.rewrite_config(config)

    @property
    def processes(self) -> list[Process]:
        """The gateways, the workers, Redis and Temporal."""
        return [*self.gateways, *self.workers, self.redis, self.temporal]

    def rewrite_config(self, changes: Mapping[str, Any]) -> None:
        """Merge `changes` into `config`, and replace the configuration file. It restarts nothing."""
        self.config = merge_config(self.config, changes)
        write_private_file(self.config_path, json.dumps(self.config, indent=2, ensure_ascii=False))

    def get_key(self, name: str = "bot") -> str:
        """Return the API key of the agent or operator `name`."""
        agent = self.config["agents"].get(name)
        return str(agent["key"] if agent else self.config["people"][name]["operator_key"])

    def client(self, name: str = "bot", gateway: int = 0) -> Reach:
        """Return a client of the agent or operator `name` for `gateways[gateway]`. The stack caches and closes it."""
        url, key = self.urls[gateway], self.get_key(name)
        if (key, url) not in self._clients:
            self._clients[key, url] = Reach(url, api_key=key)
        return self._clients[key, url]

    def get_direct_client(self, name: str = "bot") -> Reach:
        """Return a client of the agent `name` that connects directly to Temporal. The stack caches and closes it."""
        if (name, None) not in self._clients:
            self._clients[name, None] = Reach.temporal(self.config_path, agent_id=name)
        return self._clients[name, None]

    def run_cli(self, *args: str | Path, name: str = "bot") -> subprocess.CompletedProcess[str]:
        """Run `agent-reach` with `args` and an empty stdin against the first gateway, with the key of `name`."""
        env = os.environ | self.env | {"REACH_URL": self.url, "REACH_API_KEY": self.get_key(name)}
        return subprocess.run(
            [*CLI_COMMAND, *args], input="", env=env, cwd=self.directory, capture_output=True, text=True, timeout=60
        )

    def read_logs(self) -> str:
        """Return the output of all workers and gateways, across restarts."""
        return "".join(process.read_output(all_runs=True) for process in (*self.workers, *self.gateways))

    def start(self) -> None:
        """Start every process that is not running, and wait until all are ready. Raises `StartError`."""
        start_processes([self.temporal, self.redis])
        start_processes([*self.workers, *self.gateways])

    def stop(self) -> None:
        """Stop the gateways and workers gracefully, then the servers. The data is kept."""
        stop_processes([*self.gateways, *self.workers])
        stop_processes([self.temporal, self.redis])

    def restart(self) -> None:
        """Stop every process, then start them all on the same data."""
        self.stop()
        self.start()

    def __enter__(self) -> Self:
        Stack.active_stacks.append(self)
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, error_type: object = None, error: BaseException | None = None, *_: object) -> None:
        Stack.active_stacks.remove(self)
        if error:
            error.add_note("The stack's last log lines:\n" + "\n".join(self.read_logs().splitlines()[-40:]))
        with self._cleanup:
            for process in self.processes:
                self._cleanup.callback(process.kill)
            for client in self._clients.values():
                client.close()
