"""Fixed and derived identifiers. Stored records and receivers depend on these values, so they never change."""

import hashlib
import json
import uuid

RESERVED_PREFIX = "reach:"
# The agent that sends escalation notices. A configured agent cannot have this name.
SYSTEM_AGENT = "reach:system"
ESCALATION_WORKFLOW_ID = "reach:escalation"
PROBE_WORKFLOW_ID = "reach:probe"
ARCHIVE_SCHEDULE_ID = "reach:archive"
MAX_WORKFLOW_ID_BYTES = 255  # Temporal's limit on PostgreSQL and MySQL

_CANONICAL_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))
_DELIVERY_ID_NAMESPACE = uuid.UUID("5b1c7a52-6f0e-4c5b-9a57-0d3e8c2f41a6")


def encode_canonical_json(value: object) -> bytes:
    """Return `value` as compact ASCII JSON with sorted keys, so that equal values give equal bytes."""
    return _CANONICAL_ENCODER.encode(value).encode()


def compute_hash(value: object, length: int = 32) -> str:
    """Return the first `length` hex digits of the SHA-256 of the canonical JSON of `value`."""
    return hashlib.sha256(encode_canonical_json(value)).hexdigest()[:length]


def derive_delivery_id(agent_id: str, key: str, part: str = "") -> str:
    """Return the UUID of a delivery of the request `key`. `part` distinguishes steps, recipients and compensations."""
    return str(uuid.uuid5(_DELIVERY_ID_NAMESPACE, _CANONICAL_ENCODER.encode([agent_id, key, part])))


def derive_thread_workflow_id(agent_id: str, thread_id: str) -> str:
    """Return the ID of the workflow of an agent's thread. A long `thread_id` is hashed to fit Temporal's limit."""
    # An agent's name contains no colon, so different pairs give different IDs.
    workflow_id = f"reach:thread:{agent_id}:{thread_id}"
    if len(workflow_id.encode()) <= MAX_WORKFLOW_ID_BYTES:
        return workflow_id
    return f"reach:long-thread:{agent_id}:{compute_hash(thread_id)}"


def derive_receipt_tag(channel: str, reference: str) -> str:
    """Return the hash that is indexed instead of a provider's `reference`, which can be a phone number."""
    return compute_hash([channel, reference], 20)
