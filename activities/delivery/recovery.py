"""Finds out what became of an attempt whose activity returned no result."""

from contextlib import suppress
from dataclasses import dataclass

from temporalio.client import Client

from ...core.attempts import AttemptResult, Completed, LedgerQuery, NotStarted
from ...core.delivery import Kind, Outcome
from ...core.errors import ReachError
from ...stores.redis.connection import RedisUnavailable
from ...stores.redis.ledger import ClaimResult, ClaimStatus, Ledger
from ...stores.temporal.history import find_first_lost_task

INTERRUPTED = Outcome(Kind.UNKNOWN, "interrupted", "the attempt was interrupted, and may have been sent")


@dataclass
class AttemptRecovery:
    """Combines the evidence of the ledger and of the workflow's history."""

    ledger: Ledger
    client: Client

    async def look_up_attempt(self, query: LedgerQuery) -> AttemptResult:
        """Return the recorded outcome of the attempt, `NotStarted` if that is proven, or else an unknown outcome."""
        claim = ClaimResult(ClaimStatus.ABSENT)
        with suppress(RedisUnavailable):
            claim = await self.ledger.look_up_attempt(query)
        if claim.outcome:
            return Completed(claim.outcome)
        # A local attempt that was never seen to start can have run only if its record can have been lost.
        is_absent = claim.status is ClaimStatus.ABSENT
        if claim.status is ClaimStatus.VOID or (
            is_absent and not (query.admitted or await self.may_have_lost_record(query))
        ):
            return NotStarted()
        return Completed(INTERRUPTED)

    async def may_have_lost_record(self, query: LedgerQuery) -> bool:
        """Return whether a local attempt can have run unrecorded: Temporal lost its task, and Redis its record."""
        with suppress(RedisUnavailable):
            if await self.ledger.is_complete_since(query.local_since or 0):
                return False
        with suppress(ReachError):
            if (lost_at := await find_first_lost_task(self.client, query.envelope.envelope_id)) is None:
                return False
            # This assumes that the two servers' clocks agree, so it applies only where a repeat is harmless.
            return not (query.may_repeat and await self.ledger.is_complete_since(lost_at))
        return True
