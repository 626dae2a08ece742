"""`fp4serve doctor`."""

import re
from typing import Annotated

import typer

from fp4serve_server.cli.options import Device, Kernel, flag


def doctor(
    device: Device = "auto",
    kernel: Kernel = None,
    shape: Annotated[
        str, flag("shape", "Experts, N and K of the weights to time the kernels on.")
    ] = "32,4096,7168",
) -> None:
    """Test and time every kernel on this GPU afresh, and report what will run, and why."""
    if not (extents := re.fullmatch(r" *(\d+) *[,x] *(\d+) *[,x] *(\d+) *", shape)):
        raise typer.BadParameter(f"{shape!r} is not E,N,K", param_hint="--shape")
    experts, n, k = map(int, extents.groups())
    if k % 16:
        raise typer.BadParameter(f"K = {k} is not a multiple of 16", param_hint="--shape")

    from fp4serve_kernels.runtime import check_weight_shape
    from fp4serve_server.cli.doctor import report

    try:
        check_weight_shape((experts, n, k))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--shape") from None
    if not report.run(device, kernel, (experts, n, k)):
        raise typer.Exit(1)
