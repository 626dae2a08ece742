"""`fp4serve demo`."""

from fp4serve_server.cli.options import Device, Kernel


def demo(device: Device = "auto", kernel: Kernel = None) -> None:
    """Start a server, upload experts, call it, check the answer and show the timings."""
    from fp4serve_server.cli.demo import tour
    from fp4serve_server.cli.startup import open_device

    tour.run(open_device(device, kernel), kernel)
