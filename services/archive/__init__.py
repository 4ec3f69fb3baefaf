"""The archive of closed requests and audit entries: writing it, scheduling that, and restoring keys."""
