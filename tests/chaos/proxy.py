"""A loopback TCP proxy that can abort its connections and add latency to them."""

import asyncio
import threading
from contextlib import suppress


class FaultInjectionProxy:
    def __init__(self, upstream_port):
        self.latency_seconds = 0.0
        self._upstream_port = upstream_port
        self._writers = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._handle_connection, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop_server(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def abort_connections(self):
        self._loop.call_soon_threadsafe(lambda: [writer.transport.abort() for writer in self._writers])

    async def _stop_server(self):
        self._server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _handle_connection(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", self._upstream_port)
            self._writers |= {writer, upstream_writer}
            await asyncio.gather(
                self._forward_stream(reader, upstream_writer), self._forward_stream(upstream_reader, writer)
            )
        writer.close()

    async def _forward_stream(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if self.latency_seconds:
                    await asyncio.sleep(self.latency_seconds)
                writer.write(data)
                await writer.drain()
        self._writers.discard(writer)
        writer.close()
