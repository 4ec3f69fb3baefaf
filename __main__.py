"""Runs the CLI for `python -m agent_reach`."""

from .cli import main

main()
