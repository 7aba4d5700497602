"""What runs inside a worker process, and the protocol that reaches it."""
