"""What operators change at run time: pauses, saved rules and directory entries.

Each change is a signal to the control workflow. That workflow, and every process that reads its history, applies the
changes with `apply_change`, so all agree on which took effect without asking a worker.

Histories store these types. `field(name=...)` gives the stored name of a field, which must never change.
"""

from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

CONTROL_WORKFLOW_ID = "reach:control"

MAX_RULE_VERSIONS = 20
_MAX_APPLIED_CHANGE_IDS = 200


class ControlChange(Struct):
    """One change by an operator. `name` is the agent, person or group that it applies to."""

    id: str
    kind: Literal["pause", "resume", "rules", "person", "group"]
    operator: str = field(name="by")
    created_at: str = field(name="at")
    name: str = ""
    value: Any = None  # None: remove the entry, or restore the file's rules
    comment: str = ""
    expected_version: int | None = field(name="expected", default=None)  # the version of the rules that it replaces


class Pause(Struct):
    """Who paused an agent, and when. The API returns these field names."""

    by: str
    at: str
    comment: str = ""


class RulesVersion(Struct):
    """One saved version of the routing rules. The API returns these field names."""

    version: int
    rules: list[dict[str, Any]] | None  # None: the file's rules
    by: str = ""
    at: str = ""
    comment: str = ""


class ControlState(Struct):
    """The result of all changes so far. `revision` counts those that took effect."""

    revision: int = 0
    paused: dict[str, Pause] = {}  # by agent ID
    versions: list[RulesVersion] = []  # oldest first
    people: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    applied_change_ids: list[str] = field(name="changes", default=[])  # the latest changes that took effect

    @property
    def rules(self) -> RulesVersion:
        """The version in force. Version 0 is the file's."""
        return self.versions[-1] if self.versions else RulesVersion(0, None)


def apply_change(state: ControlState, change: ControlChange) -> ControlState:
    """Return a new state with `change` applied, or `state` itself if `change` is a duplicate or outdated."""

    def replace_entry(entries: dict[str, Any], value: Any) -> dict[str, Any]:
        return {name: entry for name, entry in (entries | {change.name: value}).items() if entry is not None}

    if change.id in state.applied_change_ids or change.expected_version not in (None, state.rules.version):
        return state
    change_ids = [*state.applied_change_ids, change.id][-_MAX_APPLIED_CHANGE_IDS:]
    updated = replace(state, revision=state.revision + 1, applied_change_ids=change_ids)
    authorship = change.operator, change.created_at, change.comment
    if change.kind == "rules":
        version = RulesVersion(state.rules.version + 1, change.value, *authorship)
        updated.versions = [*state.versions, version][-MAX_RULE_VERSIONS:]
    elif change.kind == "person":
        updated.people = replace_entry(state.people, change.value)
    elif change.kind == "group":
        updated.groups = replace_entry(state.groups, change.value)
    else:
        updated.paused = replace_entry(state.paused, Pause(*authorship) if change.kind == "pause" else None)
    return updated
