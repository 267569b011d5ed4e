"""Models that read a whole text and give numbers for it: embedders and rerankers."""
