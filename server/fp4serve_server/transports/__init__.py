"""What listens on ports: gRPC for calls, and HTTP for metrics and probes."""
