"""Calls the user's own router, with a timeout."""

import asyncio
import copy
import inspect
import pkgutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..channels.transport import HttpClient, TransportFault
from ..core.config.rules import RouterConfig
from ..core.errors import ConfigError
from ..core.observability.logs import log_exception
from ..core.request import PRIORITIES, Request
from ..routing.channel_selection import RouterResponse

MAX_THREADS = 32

RouterFunction = Callable[[dict[str, Any]], Any]


class _HttpStatusError(Exception):
    """The router responded with a status other than 2xx. The message goes into the timeline."""


def _import_callable(name: str) -> RouterFunction:
    try:
        function: RouterFunction = pkgutil.resolve_name(name)
    except Exception as error:
        raise ConfigError(f"router.callable: cannot load {name}: {error!r}; check PYTHONPATH") from None
    if not callable(function):
        raise ConfigError(f"router.callable: {name} is not callable; name a function")
    return function


class ExternalRouter:
    """The HTTP endpoint or Python function in `config`. Raises `ConfigError` if the function cannot be imported."""

    def __init__(self, config: RouterConfig) -> None:
        self.config = config
        self._function = _import_callable(config.callable) if config.callable else None
        self._thread_limit = threading.BoundedSemaphore(MAX_THREADS)

    async def request_route(self, request: Request, http: HttpClient) -> RouterResponse:
        """Return the router's channel and priority for `request`. A failure is returned as `error`, not raised."""
        fields = request.to_stored_dict() | {"priority": request.priority}
        try:
            async with asyncio.timeout(self.config.timeout):
                result = await (self._call_function(fields) if self._function else self._post_request(fields, http))
        except TimeoutError:
            return RouterResponse(error=f"gave no answer within {self.config.timeout:g} s")
        except (TransportFault, _HttpStatusError) as error:
            return RouterResponse(error=f"failed: {error}")
        except Exception as error:
            log_exception("router_failed", key=request.envelope_id)
            return RouterResponse(error=f"raised {type(error).__name__}")
        route = result if isinstance(result, dict) else {"channel": result}
        channel, priority = route.get("channel"), str(route.get("priority")).upper()
        if not channel or not isinstance(channel, str):
            return RouterResponse(error="named no channel")
        return RouterResponse(channel, priority if priority in PRIORITIES else None)

    async def _post_request(self, fields: dict[str, Any], http: HttpClient) -> Any:
        assert self.config.url
        url, timeout_seconds = self.config.url.get_secret_value(), self.config.timeout + 1
        headers = {name: value.get_secret_value() for name, value in self.config.headers.items()}
        response = await http.request("POST", url, timeout=timeout_seconds, headers=headers, json=fields)
        if not 200 <= response.status < 300:
            raise _HttpStatusError(f"it answered {response.status}")
        return response.json()

    async def _call_function(self, fields: dict[str, Any]) -> Any:
        """Run a blocking function on a daemon thread. In a pool, one that hangs would keep the process from exiting."""
        function, fields = self._function, copy.deepcopy(fields)
        assert function
        if inspect.iscoroutinefunction(function):
            return await function(fields)
        while not self._thread_limit.acquire(blocking=False):
            await asyncio.sleep(0.01)
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run_in_thread() -> None:
            try:
                future.set_result(function(fields))
            except Exception as error:
                future.set_exception(error)
            finally:
                self._thread_limit.release()

        threading.Thread(target=run_in_thread, name="router", daemon=True).start()
        return await asyncio.wrap_future(future)
