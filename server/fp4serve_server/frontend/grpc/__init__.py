"""The gRPC frontend serves the Compute stream, the unary calls, health and reflection."""
