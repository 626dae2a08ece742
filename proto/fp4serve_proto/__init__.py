"""The gRPC protocol. `v1` has its definition and its stubs."""
