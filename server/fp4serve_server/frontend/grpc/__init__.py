"""What listens: gRPC and a unix socket for calls, and HTTP for metrics and probes."""
