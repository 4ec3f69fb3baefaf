"""Temporal: the client, the encrypting codec, and reading workflows, histories and the visibility index."""
