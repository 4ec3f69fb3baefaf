"""The `http` channel, which calls any HTTP API that the configuration describes."""
