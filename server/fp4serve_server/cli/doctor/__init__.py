"""The `fp4serve doctor` command."""

import re
from typing import Annotated

import typer

from fp4serve_server.cli.options import Device, Kernel, flag


def doctor(
    device: Device = "auto",
    kernel: Kernel = None,
    shape: Annotated[
        str, flag("Autotune on weights of this shape, given as experts,N,K.")
    ] = "32,4096,7168",
) -> None:
    """Self-test and autotune every kernel on this GPU again, and report which will run."""
    extents = re.fullmatch(r" *(\d+) *[,x] *(\d+) *[,x] *(\d+) *", shape)
    if not extents:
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
