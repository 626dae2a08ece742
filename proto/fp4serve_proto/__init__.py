"""The gRPC protocol: its definition, its stubs, and tensors as messages."""
