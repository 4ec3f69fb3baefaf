"""Polls a request or a set of batches for `--wait` and `--watch`, and derives the exit code from the outcome."""

import time
from typing import TYPE_CHECKING, NoReturn

from ..core.status import Status
from ..core.views import RequestView, TimelineEntry
from .exit_codes import EXIT_REQUEST_FAILED, EXIT_STILL_OPEN
from .output import format_timeline_entry, print_json, print_lines, print_view

if TYPE_CHECKING:
    from ..starter.sync_client import Reach, SentMany

_SUCCESS_STATUSES = {Status.DELIVERED, Status.ANSWERED, Status.APPROVED}
FAILURE_STATUSES = {"dead", "unknown", "rejected", "expired", "compensated", "cancelled", "dropped"}
_FINAL_STATUSES = _SUCCESS_STATUSES | FAILURE_STATUSES
_POLL_SECONDS = 1.0


def get_exit_code(view: RequestView) -> int:
    """Return the exit code for `view`. A request that needs an operator counts as failed, although it is open."""
    if view.status in (Status.DEAD, Status.UNKNOWN):
        return EXIT_REQUEST_FAILED
    if not view.closed:
        return EXIT_STILL_OPEN
    return 0 if view.status in _SUCCESS_STATUSES else EXIT_REQUEST_FAILED


def follow_request(reach: "Reach", key: str, timeout_seconds: float, watch: bool, as_json: bool) -> NoReturn:
    """Wait up to `timeout_seconds` until the request `key` closes or needs an operator, then print it and exit.

    `watch` also prints each new timeline entry or, with `as_json`, each changed view.
    """
    deadline, printed_timeline = time.monotonic() + timeout_seconds, list[TimelineEntry]()
    wait_seconds, is_settled = 0.0 if watch else min(timeout_seconds, _POLL_SECONDS), False
    while True:
        # A request that settles may need an operator. Once it has settled, only its closing ends a poll early.
        view = reach.status(key, wait=wait_seconds, until_closed=is_settled)
        remaining_seconds = deadline - time.monotonic()
        if watch and not as_json:
            print_lines(*(format_timeline_entry(entry) for entry in view.timeline if entry not in printed_timeline))
        if (exit_code := get_exit_code(view)) != EXIT_STILL_OPEN or remaining_seconds <= 0:
            print_view(view, as_json, with_timeline=not watch)
            raise SystemExit(exit_code)
        if watch and as_json and view.timeline != printed_timeline:
            print_json(view)
        printed_timeline, is_settled = view.timeline, view.is_settled
        wait_seconds = min(remaining_seconds, _POLL_SECONDS)


def wait_for_batches(sent: "SentMany", timeout_seconds: float) -> RequestView:
    """Return the view of `sent` once it closes, only operators can advance it, or `timeout_seconds` have passed.

    On a terminal, it shows a progress bar meanwhile.
    """
    from tqdm import tqdm

    deadline, is_settled = time.monotonic() + timeout_seconds, False
    with tqdm(desc="Sending", total=sent.count, unit="", disable=None) as progress_bar:
        while True:
            view = sent.wait(min(max(deadline - time.monotonic(), 0), _POLL_SECONDS), until_closed=is_settled)
            counts, is_settled = view.items or {}, view.is_settled
            progress_bar.update(sum(counts.get(status, 0) for status in _FINAL_STATUSES) - progress_bar.n)
            needs_operator = counts and counts.keys() <= _FINAL_STATUSES and get_exit_code(view) == EXIT_REQUEST_FAILED
            if view.closed or needs_operator or time.monotonic() >= deadline:
                return view
