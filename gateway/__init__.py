"""The HTTP server: the API, provider callbacks, approval pages and the operator console."""
