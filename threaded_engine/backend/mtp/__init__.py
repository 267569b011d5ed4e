"""Multi-token prediction: the head with which a Qwen3.5 model drafts for itself."""
