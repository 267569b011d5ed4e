"""From an image to its embeddings."""
