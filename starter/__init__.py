"""The client SDK, and its adapters for agent frameworks, Temporal workflows, message queues and SQL outboxes."""
