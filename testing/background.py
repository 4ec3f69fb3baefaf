"""The base class of the in-process test servers."""

import asyncio
import threading
from abc import ABC, abstractmethod
from typing import Self


class BackgroundServer(ABC):
    """A context manager that serves on a free loopback `port`, with its own thread and event loop."""

    @abstractmethod
    async def _create_listener(self) -> asyncio.Server:
        """Start listening, on the server's event loop."""

    @abstractmethod
    def _drop_connections(self) -> None:
        """Abort every open connection, on the server's event loop."""

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=type(self).__name__, daemon=True)
        self._thread.start()
        self._listener = asyncio.run_coroutine_threadsafe(self._create_listener(), self._loop).result()
        self.port: int = self._listener.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        self._listener.close()
        self._drop_connections()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
