"""Encryption, tokens and redaction."""
