"""What a model remembers of each sequence."""
