"""`fp4serve build`."""


def build() -> None:
    """Compile the kernels for every supported GPU into FP4SERVE_CACHE_DIR. Needs no GPU."""
    from fp4serve_kernels._native import build_config
    from fp4serve_kernels._native.build import is_wanted
    from fp4serve_server.cli.startup import build_kernels

    for lib in filter(is_wanted, build_config.ALL):
        print(build_kernels(lib))
