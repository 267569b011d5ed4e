"""The threads around the core: a mailbox in, an outbox out, and the two loops."""
