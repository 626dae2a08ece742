"""Between a caller's objects and the protocol's messages."""
