"""`fp4serve bench`."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from fp4serve_server.cli.bench.shapes import CPU_SHAPES, LAYER_SHAPES, SHAPES
from fp4serve_server.cli.options import Device, Kernel, flag

_NAMES = (*SHAPES, *LAYER_SHAPES)


class Part(StrEnum):
    KERNELS = "kernels"
    LAYERS = "layers"
    CALLS = "calls"


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def bench(
    shapes: Annotated[
        str | None,
        flag("shapes", f"Of {', '.join(_NAMES)}. All on a GPU, {','.join(CPU_SHAPES)} on a CPU."),
    ] = None,
    only: Annotated[Part | None, flag("only", "Time just one of the three.")] = None,
    dtype: Annotated[Dtype, flag("dtype", "Of activations and results.")] = Dtype.BFLOAT16,
    device: Device = "auto",
    kernel: Kernel = None,
    as_json: Annotated[bool, flag("json", "Print JSON in place of tables.")] = False,
) -> None:
    """Time kernels and MoE layers beside their peers, and calls to a server. All are checked."""
    names = [name.strip() for name in shapes.split(",")] if shapes else []
    if unknown := [name for name in names if name not in _NAMES]:
        raise typer.BadParameter(f"{unknown[0]!r} is not a shape", param_hint="--shapes")
    if (
        names
        and only
        and not any((name in LAYER_SHAPES) == (only == Part.LAYERS) for name in names)
    ):
        raise typer.BadParameter(f"none of them is a shape of {only}", param_hint="--shapes")

    from fp4serve_server.cli.bench import suite, tables
    from fp4serve_server.cli.startup import open_device

    opened = open_device(device, kernel)
    names = names or list(_NAMES if opened.type == "cuda" else CPU_SHAPES)
    results = suite.run(names, [only] if only else list(Part), opened, dtype, kernel)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        tables.show(results)
