"""From a step's rows to their tokens."""
