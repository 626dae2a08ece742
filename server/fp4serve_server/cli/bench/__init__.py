"""`fp4serve bench`."""

import json
import sys
from typing import Annotated, Any, Literal, get_args

import typer

from fp4serve_server.cli.bench.shapes import (
    CPU_SHAPES,
    EVERY_SHAPE,
    LAYER_SHAPES,
    MODEL_SHAPES,
    PAYLOAD_SHAPES,
    SHAPES,
    shapes_of,
)
from fp4serve_server.cli.options import Device, Kernel, flag

_LOCAL_SHAPES = (*SHAPES, *MODEL_SHAPES, *LAYER_SHAPES)
_NAMES = (*_LOCAL_SHAPES, *PAYLOAD_SHAPES)
_LOAD = {"rich_help_panel": "With an address"}
_LOAD_FLAGS = ("clients", "seconds", "rate", "transport", "weights", "rows", "top_k")
_LOCAL_FLAGS = ("only", "device", "kernel")


Part = Literal["kernels", "models", "layers", "host", "calls"]
Dtype = Literal["bfloat16", "float16"]
Transport = Literal["auto", "shared", "stream", "unary"]  # the client's own would import torch


def bench(
    context: typer.Context,
    address: Annotated[
        str | None, typer.Argument(metavar="[ADDRESS]", help="A running server to put load on.")
    ] = None,
    shapes: Annotated[str | None, flag("shapes", f"Of {', '.join(_NAMES)}.")] = None,
    only: Annotated[Part | None, flag("only", "Time just one part.")] = None,
    dtype: Annotated[Dtype, flag("dtype", "Of activations and results.")] = "bfloat16",
    device: Device = "auto",
    kernel: Kernel = None,
    as_json: Annotated[bool, flag("json", "Print JSON in place of tables.")] = False,
    clients: Annotated[int, flag("clients", "Processes.", min=1, max=256, **_LOAD)] = 1,
    seconds: Annotated[float, flag("seconds", "For each shape.", min=0, max=86400, **_LOAD)] = 5,
    rate: Annotated[
        float | None, flag("rate", "Calls a second for each client.", min=0.01, max=1e6, **_LOAD)
    ] = None,
    transport: Annotated[Transport, flag("transport", "As Client's.", **_LOAD)] = "auto",
    weights: Annotated[
        str | None, flag("weights", "Call this resident name, and upload nothing.", **_LOAD)
    ] = None,
    rows: Annotated[
        int, flag("rows", "Or tokens, in each call of --weights.", min=1, max=1 << 20, **_LOAD)
    ] = 16,
    top_k: Annotated[int, flag("top-k", "If --weights is a layer.", min=1, **_LOAD)] = 8,
) -> None:
    """Time kernels, layers and calls on this machine, or put load on a server at ADDRESS."""
    if address:
        _refuse_given(context, _LOCAL_FLAGS, "it is for this machine, and not for an address")
        if weights:
            _refuse_given(context, ["shapes"], "--weights takes its place")
        else:
            _refuse_given(context, ["rows", "top_k"], "it needs --weights")
    else:
        _refuse_given(context, _LOAD_FLAGS, "it needs an address")
    names = [name.strip() for name in shapes.split(",")] if shapes else []
    if unknown := [name for name in names if name not in _NAMES]:
        raise typer.BadParameter(f"{unknown[0]!r} is not a shape", param_hint="--shapes")

    if address:
        if local := [name for name in names if name not in EVERY_SHAPE]:
            raise typer.BadParameter(f"{local[0]} is not for an address", param_hint="--shapes")

        from fp4serve_server.cli.bench import remote

        targets = [remote.Resident(weights, rows, top_k)] if weights else names or PAYLOAD_SHAPES
        pressure = remote.Pressure(clients, seconds, rate, transport)
        results = remote.run(address, list(targets), pressure, dtype)
    else:
        results = _run_here(names, only, device, kernel, dtype)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        from fp4serve_server.cli.bench import tables

        tables.show(results)
    if failures := results.get("failures"):
        sys.exit("\n".join(f"fp4serve: {failure}" for failure in failures))


def _refuse_given(context: typer.Context, names: tuple[str, ...] | list[str], why: str) -> None:
    """A variable may well be meant for a server, so only the command line counts."""
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise typer.BadParameter(why, param_hint=f"--{name.replace('_', '-')}")


def _run_here(
    names: list[str], only: Part | None, device: str, kernel: str | None, dtype: str
) -> dict[str, Any]:
    if remote := [name for name in names if name not in _LOCAL_SHAPES]:
        raise typer.BadParameter(f"{remote[0]} needs an address", param_hint="--shapes")
    if names and only and set(names).isdisjoint(shapes_of(only)):
        raise typer.BadParameter(f"none of them is a shape of {only}", param_hint="--shapes")

    from fp4serve_server.cli.bench import suite
    from fp4serve_server.cli.startup import open_device

    opened = open_device(device, kernel)
    parts = [only] if only else list(get_args(Part))
    if opened.type == "cuda":
        return suite.run(names or _LOCAL_SHAPES, parts, opened, dtype, kernel)
    if only == "host":
        raise typer.BadParameter("on a CPU, a call is all host time", param_hint="--only")
    if only == "models" and not names:
        raise typer.BadParameter("on a CPU, name the models' shapes", param_hint="--shapes")
    parts = [part for part in parts if part != "host"]
    return suite.run(names or CPU_SHAPES, parts, opened, dtype, kernel)
