"""The background tasks of a process."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class TaskSupervisor:
    """Keeps a reference to each running task. Unlike in a `TaskGroup`, one task's failure cancels no other."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine` in the background."""
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    async def cancel_all(self) -> None:
        """Cancel every task, and wait until all have ended."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
