"""The `email` channel: sends over SMTP, and parses replies and bounces."""
