"""Package fp4serve.v1. `make stubs` generates the Python files from the .proto file."""
