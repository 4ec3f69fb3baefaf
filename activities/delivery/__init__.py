"""Everything that makes one attempt: admission, the message, the ledger and the channel call."""
