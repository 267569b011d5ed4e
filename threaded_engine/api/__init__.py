"""What a host calls: the ABC, and the two convenience layers over it."""
