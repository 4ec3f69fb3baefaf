"""Redis: the send ledger, rate limits and other shared state. All of it can be lost."""
