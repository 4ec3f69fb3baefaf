"""Keeps a workflow's search attributes current."""

from temporalio import workflow


def upsert_changed_attributes(indexed: dict[str, list[str]], current: dict[str, list[str]]) -> None:
    """Upsert the search attributes of `current` that differ from `indexed`, and update `indexed` to match."""
    if changed := {name: value for name, value in current.items() if value != indexed.get(name, [])}:
        indexed.update(changed)
        workflow.upsert_search_attributes(changed)
