"""From schemas and tools to the tokens that may come next."""
