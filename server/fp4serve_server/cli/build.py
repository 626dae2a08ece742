"""`fp4serve build`."""


def build() -> None:
    """Compile the kernels for every supported GPU into FP4SERVE_CACHE_DIR. Needs no GPU."""
    from fp4serve_server.cli.startup import build_kernels

    print(build_kernels())
