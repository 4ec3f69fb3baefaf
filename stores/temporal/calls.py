"""Timeouts, error translation and retries for calls to Temporal."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode
from tenacity import retry, retry_if_exception, wait_fixed

from ...core.errors import NotFound, Unavailable

CALL_TIMEOUT_SECONDS = 5.0
QUERY_TIMEOUT_SECONDS = 10.0


class SearchAttributesMissing(Unavailable):
    """The namespace lacks the search attributes, so no request can be accepted."""


@asynccontextmanager
async def guard_temporal_call(resource: str, timeout: float | None = CALL_TIMEOUT_SECONDS) -> AsyncIterator[None]:
    """Bound the enclosed calls by `timeout` seconds, and raise their errors as `Unavailable`.

    If Temporal does not find what they refer to, raise `NotFound` with `resource` as its name.
    """
    try:
        async with asyncio.timeout(timeout):
            yield
    except RPCError as error:
        # A missing namespace has the same status. Other messages can quote a key, which may contain any word.
        if error.status is RPCStatusCode.NOT_FOUND and not error.message.lower().startswith("namespace"):
            raise NotFound(f"there is no {resource}") from None
        if "search attribute" in error.message.lower():
            raise SearchAttributesMissing(
                "Temporal lacks the search attributes; start a worker once to add them"
            ) from None
        raise Unavailable(f"Temporal answered {error.status.name}: {error.message[:200]}") from None
    except TimeoutError:
        raise Unavailable("Temporal or the workers did not answer in time") from None
    except RuntimeError as error:
        if "connect" not in str(error).lower():
            raise
        raise Unavailable(
            "cannot connect to Temporal; check that it runs at temporal.address, and temporal.tls"
        ) from None


def _is_workflow_closing(error: BaseException) -> bool:
    return (
        isinstance(error, RPCError)
        and error.status is RPCStatusCode.RESOURCE_EXHAUSTED
        and "is closing" in error.message
    )


@retry(retry=retry_if_exception(_is_workflow_closing), wait=wait_fixed(0.05))
async def signal_with_retry(signal: Callable[..., Awaitable[object]], *args: Any, **options: Any) -> None:
    """Await `signal(*args, **options)`, and retry while a busy workflow that closes or continues-as-new rejects it.

    It retries without limit, so call it inside `guard_temporal_call`.
    """
    await signal(*args, **options)


async def signal_request(client: Client, key: str, name: str, argument: Any) -> None:
    """Send the signal `name` with `argument` to the request `key`. Raises `NotFound` if that has closed."""
    async with guard_temporal_call(f"open request {key!r}"):
        await signal_with_retry(client.get_workflow_handle(key).signal, name, argument)


async def find_workflow(
    client: Client, workflow_id: str, timeout: float = CALL_TIMEOUT_SECONDS
) -> WorkflowExecutionDescription | None:
    """Return the description of the latest run of `workflow_id`, or None if there is none. Raises `Unavailable`."""
    with suppress(NotFound):
        async with guard_temporal_call("workflow", timeout):
            return await client.get_workflow_handle(workflow_id).describe()
    return None


async def start_workflow_once(
    client: Client, workflow: str, *args: Any, timeout: float = CALL_TIMEOUT_SECONDS, **options: Any
) -> str | None:
    """Start `workflow` with `args` and `options`. Return its run ID, or None if its ID is taken. Raises `Unavailable`.

    Unless `options` has an `id_reuse_policy`, an ID stays taken after its workflow has closed.
    """
    options.setdefault("id_reuse_policy", WorkflowIDReusePolicy.REJECT_DUPLICATE)
    with suppress(WorkflowAlreadyStartedError):
        async with guard_temporal_call("namespace", timeout):
            return (await client.start_workflow(workflow, args=args, **options)).first_execution_run_id
    return None
