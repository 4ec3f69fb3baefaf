"""Runs a request as a child of your own Temporal workflow.

The child runs on your worker and submits through the SDK, so the request gets the same validation, owner and thread
order as any other. Only ciphertext passes through your histories and your data converter.
"""

import asyncio
import base64
import json
import math
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.worker import Interceptor, WorkflowInterceptorClassInput

with workflow.unsafe.imports_passed_through():
    from ..core.config_file import load_client_config
    from ..core.errors import Conflict, Forbidden, InvalidRequest, KeyReused, NotFound
    from ..core.serialization import convert_to_type, encode_json
    from ..core.validation import validate_json
    from ..core.views import RequestView
    from ..stores.temporal.client import create_payload_cipher
    from .client import AsyncReach

# The input of the child and of its activities: `key`, `until` and the encrypted `request`. These names are stored in
# histories. It is a plain dict, which any data converter can encode.
ChildInput = dict[str, str]

_SUBMIT_ACTIVITY, _WAIT_ACTIVITY, _CANCEL_ACTIVITY = "reach_submit", "reach_wait", "reach_cancel"
_ENCRYPT_FUNCTION, _DECRYPT_FUNCTION = "reach_encrypt", "reach_decrypt"
_HEARTBEAT_SECONDS = 10.0
_RETRY_FOREVER = RetryPolicy(maximum_interval=timedelta(seconds=30))


async def reach_child(
    request: dict[str, Any], *, until: Literal["accepted", "rest", "closed"] = "closed"
) -> RequestView:
    """Submit `request`, which needs an `envelope_id`, from a workflow, and return its view.

    `until` selects when: once the request is stored (`accepted`), settled (`rest`) or `closed`. Cancelling the calling
    workflow cancels the request. A rejected request raises `ApplicationError`, whose `type` is the error code. Raises
    `RuntimeError` if the worker lacks the `ReachChildren` interceptor.
    """
    extern_functions = workflow.extern_functions()
    if _ENCRYPT_FUNCTION not in extern_functions:
        raise RuntimeError("pass `interceptors=[ReachChildren(...)]` to this worker")
    try:
        validate_json(request, "the request")
        if request.get("envelope_id") in (None, "") or until not in ("accepted", "rest", "closed"):
            raise InvalidRequest("the request needs an envelope_id, and `until` must be accepted, rest or closed")
    except InvalidRequest as error:
        raise ApplicationError(str(error), type=error.code, non_retryable=True) from None
    encrypted_result = await workflow.execute_child_workflow(
        ReachChild.run,
        {"key": str(request["envelope_id"]), "until": until, "request": extern_functions[_ENCRYPT_FUNCTION](request)},
        id=f"reach:child:{workflow.uuid4()}",
        parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
    )
    if "error" in (result := extern_functions[_DECRYPT_FUNCTION](encrypted_result)):
        raise ApplicationError(result["detail"], type=result["error"], non_retryable=True)
    return convert_to_type(result, RequestView)


def _start_activity(name: str, child_input: ChildInput) -> "asyncio.Task[str]":
    return workflow.start_activity(
        name,
        child_input,
        start_to_close_timeout=timedelta(days=3650) if name == _WAIT_ACTIVITY else timedelta(minutes=1),
        heartbeat_timeout=timedelta(seconds=3 * _HEARTBEAT_SECONDS) if name == _WAIT_ACTIVITY else None,
        retry_policy=_RETRY_FOREVER,
    )


@workflow.defn(name="ReachChild")
class ReachChild:
    """The child workflow of `reach_child`. Register it on your worker."""

    @workflow.run
    async def run(self, child_input: ChildInput) -> str:
        """Submit the request of `child_input`, wait for it, and return its encrypted view or error."""
        submission, key_input = _start_activity(_SUBMIT_ACTIVITY, child_input), child_input | {"request": ""}
        try:
            return await asyncio.shield(submission) or await _start_activity(_WAIT_ACTIVITY, key_input)
        except (asyncio.CancelledError, ActivityError):
            # The workflow was cancelled. An unfinished submission could start a request that nothing cancels.
            if not await submission:
                await _start_activity(_CANCEL_ACTIVITY, key_input)
            raise


class ReachChildren(Interceptor):
    """Enables `reach_child` on a worker. Pass the worker this interceptor, its `activities` and `ReachChild`.

    `config` and `agent_id` are those of `Reach.temporal`. Raises `ConfigError` if the file is invalid.
    """

    def __init__(self, config: str | Path, *, agent_id: str) -> None:
        self._reach = AsyncReach.temporal(config, agent_id=agent_id)
        self._cipher = create_payload_cipher(load_client_config(config))
        self.activities = [self._submit_request, self._wait_for_request, self._cancel_request]

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> None:
        """Expose encryption to sandboxed workflow code as extern functions of `input`, and intercept nothing."""
        input.unsafe_extern_functions.update({_ENCRYPT_FUNCTION: self._encrypt, _DECRYPT_FUNCTION: self._decrypt})

    def _encrypt(self, value: Any) -> str:
        with workflow.unsafe.imports_passed_through():  # the cipher imports modules lazily
            return base64.b64encode(self._cipher.encrypt(encode_json(value))).decode()

    def _decrypt(self, ciphertext: str) -> Any:
        with workflow.unsafe.imports_passed_through():
            return json.loads(self._cipher.decrypt(base64.b64decode(ciphertext)))

    @activity.defn(name=_SUBMIT_ACTIVITY)
    async def _submit_request(self, child_input: ChildInput) -> str:
        """Return the encrypted error if the request is rejected, and otherwise an empty string."""
        try:
            await self._reach.submit(self._decrypt(child_input["request"]))
        except (InvalidRequest, KeyReused, Forbidden, Conflict) as error:
            return self._encrypt({"error": error.code, "detail": str(error)})
        return ""

    @activity.defn(name=_WAIT_ACTIVITY)
    async def _wait_for_request(self, child_input: ChildInput) -> str:
        key, until = child_input["key"], child_input["until"]
        wait_seconds = 0 if until == "accepted" else math.inf
        status_task = asyncio.create_task(self._reach.status(key, wait=wait_seconds, until_closed=until == "closed"))
        try:
            while not (await asyncio.wait([status_task], timeout=_HEARTBEAT_SECONDS))[0]:
                activity.heartbeat()
            return self._encrypt(status_task.result())
        except NotFound as error:
            return self._encrypt({"error": error.code, "detail": str(error)})
        finally:
            status_task.cancel()

    @activity.defn(name=_CANCEL_ACTIVITY)
    async def _cancel_request(self, child_input: ChildInput) -> str:
        await self._reach.cancel(child_input["key"])
        return ""
