"""What passes between the parts: requests, outputs, the trace, and what the core asks of a backend."""
