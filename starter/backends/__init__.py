"""The transports of the SDK: HTTP to the gateway, or a direct connection to Temporal."""
