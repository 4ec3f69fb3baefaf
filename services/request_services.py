"""Builds the services that submit and read requests. They need only Temporal, so the SDK uses them too."""

from collections.abc import Callable, Iterable

from temporalio.client import Client

from ..core.security.encryption import PayloadCipher
from ..stores.redis.ledger import Ledger
from ..stores.temporal.threads import ThreadStore
from ..stores.temporal.visibility import RequestIndex
from .batch_items import BatchItemFinder
from .batch_queries import BatchQueries
from .request_queries import RequestQueries
from .submission import Submitter


class RequestServices:
    """With a `ledger`, they also find the bulk items of the agents in `list_agent_ids()` by key."""

    def __init__(
        self,
        client: Client,
        task_queue: str,
        cipher: PayloadCipher,
        ledger: Ledger | None = None,
        list_agent_ids: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self.client = client
        self.threads = ThreadStore(client, task_queue)
        self.index = RequestIndex(client, cipher)
        self.items = BatchItemFinder(client, ledger, list_agent_ids)
        self.queries = RequestQueries(client, self.items)
        self.batches = BatchQueries(self.queries, self.index, self.items)
        self.submitter = Submitter(client, task_queue, cipher, self.threads, self.queries, self.batches)
