"""Runs a function in a group of processes that start and terminate together."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import wait


def _run_child(target: Callable[[int], None], process_index: int) -> None:
    def terminate_after_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()  # returns however the parent exits, including by SIGKILL
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=terminate_after_parent, daemon=True).start()
    target(process_index)


def run_in_processes(target: Callable[[int], None], process_count: int) -> int:
    """Call `target(index)` in each of `process_count` processes, and terminate the others when one exits.

    Returns the exit code: 1 if a process failed and this one received no SIGTERM or SIGINT, and otherwise 0.
    """
    context = multiprocessing.get_context("spawn")
    children = [context.Process(target=_run_child, args=(target, index)) for index in range(process_count)]
    was_signalled = False

    def terminate_children(*signal_arguments: object) -> None:
        nonlocal was_signalled
        was_signalled |= bool(signal_arguments)
        for child in children:
            child.terminate()

    for child in children:
        child.start()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, terminate_children)
    wait([child.sentinel for child in children])
    terminate_children()
    for child in children:
        child.join()
    return int(not was_signalled and any(child.exitcode for child in children))
