"""The transports that carry a request to one server: shared memory, a stream and unary RPCs."""
