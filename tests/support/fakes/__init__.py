"""Fake provider servers, on loopback."""
