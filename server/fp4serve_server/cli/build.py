"""The `fp4serve build` command."""


def build() -> None:
    """Compile the kernels for every supported GPU into FP4SERVE_CACHE_DIR. No GPU is needed."""
    from fp4serve_server.cli.startup import build_kernels

    for path in build_kernels():
        print(path)
