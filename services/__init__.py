"""The use cases that the gateway, the CLI and the workers share. `container.py` builds them."""
