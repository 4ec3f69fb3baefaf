"""Seeded fault injection into a full stack, checked against what clients and receivers observe. Run `make chaos`."""
