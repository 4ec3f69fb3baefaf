"""`agent-reach dev`: Temporal, Redis, a worker and the gateway as child processes on loopback."""
