"""Holds a callback that arrived before its send was recorded, until a request reports the reference that it names."""

import asyncio

from temporalio import workflow

from ..core import names
from ..core.threads import UnmatchedCallback
from .scheduler import WorkflowScheduler

# The delay doubles from 0.2 s, so these attempts span a little over a day.
MAX_MATCH_ATTEMPTS = 19


@workflow.defn(name=names.UNMATCHED_CALLBACK_WORKFLOW)
class UnmatchedCallbackWorkflow:
    """Stores one unmatched callback, and retries matching it with exponential backoff."""

    @workflow.run
    async def run(self, unmatched: UnmatchedCallback) -> str:
        """Retry matching `unmatched` to a request, and return a description of the result."""
        for attempt in range(MAX_MATCH_ATTEMPTS):
            await asyncio.sleep(0.2 * 2**attempt)
            if await WorkflowScheduler().execute_local_activity(names.MATCH_CALLBACK, unmatched, bool):
                return "matched"
        return "no request has this receipt"
