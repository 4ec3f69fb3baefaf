"""Context managers that run real Redis and Temporal servers on free ports, with temporary data.

After `stop()` or `kill()`, `start()` restarts a server on the same port with the same data.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from ..devstack.ports import find_free_port
from ..devstack.redis import LocalRedis
from ..devstack.temporal import LocalTemporal


class RedisServer(LocalRedis):
    """A temporary Redis at `url`."""

    def __init__(self) -> None:
        self._directory = TemporaryDirectory(prefix="reach-redis-")
        super().__init__(Path(self._directory.name), find_free_port())

    def erase_data(self) -> None:
        """Discard all keys, scripts and connections, as replacing the machine would.

        A running server is restarted before this returns; a stopped one stays stopped.
        """
        was_running = self.is_running
        self.kill()
        shutil.rmtree(self._data_path)
        self._data_path.mkdir()
        if was_running:
            self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._directory.cleanup()


class TemporalServer(LocalTemporal):
    """A temporary Temporal at `address`. With `ui` it serves the Temporal UI, which decodes at `codec_url`."""

    def __init__(self, *, ui: bool = False, codec_url: str | None = None) -> None:
        self._directory = TemporaryDirectory(prefix="reach-temporal-")
        ui_port = find_free_port() if ui else None
        super().__init__(Path(self._directory.name), find_free_port(), ui_port=ui_port, codec_url=codec_url)

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._directory.cleanup()
