"""The exit codes of the CLI, other than 0."""

EXIT_REFUSED, EXIT_BAD_INPUT, EXIT_UNAVAILABLE = 1, 2, 3
# After `--wait` or `--watch`: the request failed or needs an operator; the wait expired first.
EXIT_REQUEST_FAILED, EXIT_STILL_OPEN = 4, 5
