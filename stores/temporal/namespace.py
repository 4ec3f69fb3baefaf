"""Reads the Temporal namespace, and checks its retention and search attributes before a worker starts."""

from temporalio.api.enums.v1 import IndexedValueType, TaskQueueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    CountWorkflowExecutionsRequest,
    DescribeNamespaceRequest,
    DescribeTaskQueueRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from ...core import search_attributes
from ...core.errors import ConfigError
from ...core.observability.logs import log_warning
from ...core.validation import HOUR_SECONDS
from .calls import CALL_TIMEOUT_SECONDS, guard_temporal_call

MIN_RETENTION_SECONDS = 72 * HOUR_SECONDS
_INDEXED_VALUE_TYPES = {
    "Keyword": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD,
    "KeywordList": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD_LIST,
}


class RetentionTooShort(ConfigError):
    """Temporal would forget keys too early. The message is `problem`, followed by `fix`."""

    def __init__(self, namespace: str, retention_seconds: float) -> None:
        self.problem = (
            f"the namespace keeps closed workflows for {retention_seconds / HOUR_SECONDS:g} h, but keys need 72 h"
        )
        self.fix = f"run: temporal operator namespace update --namespace {namespace} --retention 72h"
        super().__init__(f"{self.problem}; {self.fix}")


async def get_retention_seconds(client: Client) -> float:
    """Return how long the namespace keeps closed workflows. Raises `Unavailable`."""
    request = DescribeNamespaceRequest(namespace=client.namespace)
    async with guard_temporal_call("namespace"):
        description = await client.workflow_service.describe_namespace(request)
    return float(description.config.workflow_execution_retention_ttl.seconds)


async def count_workflows(client: Client, query: str, timeout: float = CALL_TIMEOUT_SECONDS) -> int:
    """Return how many workflows match the visibility `query`. Raises `Unavailable`."""
    async with guard_temporal_call("namespace", timeout):
        request = CountWorkflowExecutionsRequest(namespace=client.namespace, query=query)
        return (await client.workflow_service.count_workflow_executions(request)).count


async def list_pollers(client: Client, task_queue: str) -> list[str]:
    """Return the identities of the workers that have polled `task_queue` in the last few minutes."""
    queue, queue_type = TaskQueue(name=task_queue), TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW
    request = DescribeTaskQueueRequest(namespace=client.namespace, task_queue=queue, task_queue_type=queue_type)
    async with guard_temporal_call("task queue"):
        return [poller.identity for poller in (await client.workflow_service.describe_task_queue(request)).pollers]


async def validate_retention(client: Client) -> float:
    """Return the retention in seconds. Raises `RetentionTooShort` if it is below `MIN_RETENTION_SECONDS`."""
    if (retention_seconds := await get_retention_seconds(client)) < MIN_RETENTION_SECONDS:
        raise RetentionTooShort(client.namespace, retention_seconds)
    return retention_seconds


async def register_search_attributes(client: Client) -> None:
    """Add the missing search attributes, or log that this failed. Raises `ConfigError` if one has the wrong type."""
    service, namespace = client.operator_service, client.namespace
    try:
        response = await service.list_search_attributes(ListSearchAttributesRequest(namespace=namespace))
        missing = {}
        for name, type_name in search_attributes.TYPES.items():
            if name not in response.custom_attributes:
                missing[name] = _INDEXED_VALUE_TYPES[type_name]
            elif response.custom_attributes[name] != _INDEXED_VALUE_TYPES[type_name]:
                raise ConfigError(
                    f"the search attribute {name} has the wrong type; remove it, or make it a {type_name}:"
                    f" temporal operator search-attribute remove --namespace {namespace} --name {name}"
                )
        if missing:
            request = AddSearchAttributesRequest(namespace=namespace, search_attributes=missing)
            await service.add_search_attributes(request)
    except RPCError as error:
        # Temporal Cloud does not expose the operator service, and another worker may have registered them first.
        if error.status is not RPCStatusCode.ALREADY_EXISTS:
            log_warning("search_attributes_not_registered", error=error.message, needed=search_attributes.TYPES)
