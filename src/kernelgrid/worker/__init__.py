"""The warm process that serves jobs, and the client that reaches it."""
