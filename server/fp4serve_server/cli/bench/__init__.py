"""The `fp4serve bench` command."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import Annotated, Literal, get_args

import typer

from fp4serve_server.cli.bench import shapes as catalog
from fp4serve_server.cli.bench.config import LoadConfig
from fp4serve_server.cli.options import Device, Kernel, flag, is_on_command_line

_NAMES = (*catalog.LOCAL_SHAPES, *catalog.PAYLOAD_SHAPES)

Part = Literal["kernels", "models", "layers", "host", "calls"]
Dtype = Literal["bfloat16", "float16"]


def bench(
    context: typer.Context,
    address: Annotated[
        str | None, typer.Argument(metavar="ADDRESS", help="Put load on this running server.")
    ] = None,
    *,
    shapes: Annotated[
        str | None, flag(f"Time these shapes, separated by commas: {', '.join(_NAMES)}.")
    ] = None,
    only: Annotated[Part | None, flag("Time only this part.")] = None,
    dtype: Annotated[Dtype, flag("Use this dtype for inputs and results.")] = "bfloat16",
    device: Device = "auto",
    kernel: Kernel = None,
    json_: Annotated[bool, flag("Print JSON in place of tables.")] = False,
    load: LoadConfig,
) -> None:
    """Time kernels, layers and calls on this machine, or put load on a server at ADDRESS."""
    names = [name.strip() for name in shapes.split(",")] if shapes else []
    _check_shapes(names, _NAMES, "{!r} is not a shape")
    if address:
        _refuse(context, ["only", "device", "kernel"], "it is for this machine, not for an address")
        if load.weights:
            _refuse(context, ["shapes"], "--weights takes its place")
        else:
            _refuse(context, ["rows", "top_k"], "it needs --weights")
        _check_shapes(names, catalog.LOAD_SHAPES, "{} is not for an address")
    else:
        _refuse(context, dataclasses.asdict(load), "it needs an address")
        _check_shapes(names, catalog.LOCAL_SHAPES, "{} needs an address")
        if names and only and set(names).isdisjoint(catalog.shapes_of(only)):
            raise typer.BadParameter(f"none of them is a shape of {only}", param_hint="--shapes")

    from fp4serve_server.cli.bench import suite
    from fp4serve_server.cli.startup import open_device

    runner = context.obj or suite.Runner  # benchmarks/baselines.py passes a subclass.
    if address:
        results = suite.run_remote(address, names or [*catalog.PAYLOAD_SHAPES], load, dtype)
    else:
        opened = open_device(device, kernel)
        parts = [only] if only else list(get_args(Part))
        if opened.type == "cpu":
            if only == "host":
                raise typer.BadParameter("on a CPU, a call is all host time", param_hint="--only")
            if only == "models" and not names:
                raise typer.BadParameter("on a CPU, name the models' shapes", param_hint="--shapes")
            parts = [part for part in parts if part != "host"]
        default = catalog.SMALL_SHAPES if opened.type == "cpu" else catalog.LOCAL_SHAPES
        results = suite.run_local(names or default, parts, opened, dtype, kernel, runner)
    if json_:
        print(json.dumps(results, indent=2))
    else:
        runner.show(results)
    if results.get("failures"):
        sys.exit("\n".join(f"fp4serve: {failure}" for failure in results["failures"]))


def _check_shapes(names: list[str], allowed: Iterable[str], message: str) -> None:
    for name in names:
        if name not in allowed:
            raise typer.BadParameter(message.format(name), param_hint="--shapes")


def _refuse(context: typer.Context, flags: Iterable[str], reason: str) -> None:
    """Refuse flags on the command line. Their variables may be set for a server, so those pass."""
    for name in flags:
        if is_on_command_line(context, name):
            raise typer.BadParameter(reason, param_hint=f"--{name.replace('_', '-')}")
