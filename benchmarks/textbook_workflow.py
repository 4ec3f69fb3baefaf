"""The baseline in the style of Temporal's tutorials: three regular activities, called from the sandbox."""

from datetime import timedelta

from temporalio import workflow

ACTIVITY_TIMEOUT = timedelta(seconds=30)


@workflow.defn
class TextbookWorkflow:
    @workflow.run
    async def run(self, message: dict) -> None:
        channel = await workflow.execute_activity("route_message", message, start_to_close_timeout=ACTIVITY_TIMEOUT)
        await workflow.execute_activity(f"send_{channel}", message, start_to_close_timeout=ACTIVITY_TIMEOUT)
        await workflow.execute_activity("record_delivery", message["key"], start_to_close_timeout=ACTIVITY_TIMEOUT)
