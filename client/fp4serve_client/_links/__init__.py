"""The three ways to carry a compute call: shared memory, the gRPC stream, and unary gRPC."""
