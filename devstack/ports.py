"""Allocates TCP ports on loopback."""

import random
import socket

LOOPBACK = "127.0.0.1"
# Below the ephemeral range, so that no outgoing connection takes a server's port while the server restarts.
_CANDIDATE_PORTS = range(12_000, 32_000)
_allocated_ports: set[int] = set()


def is_port_free(port: int, host: str = LOOPBACK) -> bool:
    """Return whether a server can bind `port` on `host`."""
    try:
        socket.create_server((host, port)).close()
    except OSError:
        return False
    return True


def find_free_port() -> int:
    """Return a free port that no earlier call in this process returned. Raises `OSError` if it finds none."""
    # SystemRandom, because processes that give `random` the same seed must not choose the same ports.
    for port in random.SystemRandom().sample(_CANDIDATE_PORTS, 1000):
        if port not in _allocated_ports and is_port_free(port):
            _allocated_ports.add(port)
            return port
    raise OSError("no free port on loopback")
