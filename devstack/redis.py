"""A local Redis with an append-only file."""

from pathlib import Path

from .ports import LOOPBACK
from .process import Process, find_program


class LocalRedis(Process):
    """Listens on `host` and `port`, with its data and log in `directory`. Raises `StartError` if not installed."""

    ready_message = "Ready to accept connections"

    def __init__(self, directory: Path, port: int, host: str = LOOPBACK) -> None:
        self.url = f"redis://{host}:{port}/0"
        self.port = port
        self._data_path = directory / "redis"
        self._data_path.mkdir(exist_ok=True)
        program = find_program("redis-server", "https://redis.io/docs/getting-started/")
        options = ["--bind", host, "--port", str(port), "--dir", str(self._data_path)]
        super().__init__("Redis", [program, *options, "--appendonly", "yes", "--save", ""], directory / "redis.log")
