"""The activities of digests."""

from dataclasses import dataclass

from temporalio import activity
from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy

from ..core import names, search_attributes
from ..core.digests import DigestItem, DigestState, SummarySubmission
from ..core.ids import RESERVED_PREFIX, compute_hash, encode_canonical_json
from ..core.plan import Ownership, Submission
from ..core.security.encryption import PayloadCipher
from ..core.status import Status
from ..routing.digest_summary import build_summary_request
from ..stores.temporal.calls import start_workflow_once


@dataclass
class DigestActivities:
    """The activities `open_digest` and `write_summary`."""

    client: Client
    task_queue: str
    cipher: PayloadCipher

    @activity.defn(name=names.OPEN_DIGEST)
    async def open_digest(self, item: DigestItem) -> str:
        """Start the digest workflow that `item` belongs to, unless it is running, and return its ID."""
        target = item.target
        # A keyed hash, because a workflow ID is not encrypted and an address is easy to guess.
        destination = encode_canonical_json([target.channel, target.to, target.user, target.digest_window_seconds])
        workflow_id = f"{RESERVED_PREFIX}digest:{item.envelope.agent_id}:{self.cipher.compute_fingerprint(destination)}"
        policy = WorkflowIDReusePolicy.ALLOW_DUPLICATE
        await start_workflow_once(
            self.client,
            names.DIGEST_WORKFLOW,
            DigestState(),
            id=workflow_id,
            task_queue=self.task_queue,
            id_reuse_policy=policy,
        )
        return workflow_id

    @activity.defn(name=names.WRITE_SUMMARY)
    async def write_summary(self, state: DigestState) -> SummarySubmission:
        """Return the request that summarizes the items of `state`."""
        request = build_summary_request(state.items, activity.info().workflow_id)
        stored = request.to_stored_dict()
        attributes = {
            search_attributes.STATUS: [Status.PENDING.value],
            search_attributes.AGENT: [request.agent_id],
            search_attributes.PRIORITY: [request.priority],
        }
        owner = Ownership(request.agent_id, compute_hash(stored), request.thread_id)
        return SummarySubmission(Submission(stored), owner, attributes)
