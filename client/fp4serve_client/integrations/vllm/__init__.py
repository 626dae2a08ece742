"""A vLLM plugin: with FP4SERVE_ADDRESS set, an engine's routed experts run on that server."""

import os

__all__ = ["register"]


def register() -> None:
    """vLLM calls this entry point in each of its processes."""
    if address := os.environ.get("FP4SERVE_ADDRESS"):
        from fp4serve_client.integrations.vllm._loader import install

        install(address)
