"""One module per protocol. Each translates a body into a Job, and outputs into its own replies."""
