"""The shared-memory frontend takes messages on a unix socket, and tensors in a shared region."""
