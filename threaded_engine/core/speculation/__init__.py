"""Drafts tokens, for the model to check several in one step."""
