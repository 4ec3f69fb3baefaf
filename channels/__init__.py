"""Channels: the interface in `base`, the shared plumbing, and the implementations in `providers`."""
