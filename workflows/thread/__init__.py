"""The workflow of one thread, which holds its order and its events."""
