"""Real servers, a complete stack and fake providers, for testing agents and channels."""
