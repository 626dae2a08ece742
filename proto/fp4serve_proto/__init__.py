"""The gRPC protocol: `v1` has its definition and stubs, and `wire` encodes what it carries."""
