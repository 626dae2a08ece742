"""The mailbox frontend takes calls that a caller's GPU writes into shared memory by itself."""
