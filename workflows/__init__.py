"""Workflow code: deterministic, with no I/O. Nothing here awaits in a `finally` block, which eviction could run."""
