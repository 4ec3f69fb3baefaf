"""Access to each store. The use cases are in `services`."""
