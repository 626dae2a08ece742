"""`fp4serve serve`. Whatever can be refused is, before the slow work of building and loading."""

import contextlib
from pathlib import Path
from typing import Annotated, Literal

import typer

from fp4serve_proto.wire.addresses import DEFAULT_ADDRESS
from fp4serve_server.address import DEFAULT_METRICS, Address
from fp4serve_server.cli.options import Device, Kernel, flag, nonempty_path
from fp4serve_server.cli.selection import MODEL_HELP, Selection
from fp4serve_server.cli.serve.capacity import LimitFlags, TuningFlags
from fp4serve_server.cli.serve.security import SecurityArgs
from fp4serve_server.observability import logs


def serve(
    context: typer.Context,
    *,
    model: Annotated[str | None, flag("model", MODEL_HELP)] = None,
    store: Annotated[
        Path | None, nonempty_path("store", "A folder that keeps uploads across restarts.")
    ] = None,
    listen: Annotated[
        str, flag("listen", "HOST:PORT for gRPC. Port 0 takes a free one.")
    ] = DEFAULT_ADDRESS,
    metrics: Annotated[
        str, flag("metrics", "HOST:PORT for /metrics, /livez and /readyz.")
    ] = DEFAULT_METRICS,
    socket: Annotated[
        Path | None, flag("socket", "A unix socket, for clients on this host to share memory.")
    ] = None,
    device: Device = "auto",
    kernel: Kernel = None,
    batch_invariant: Annotated[
        bool, flag("batch-invariant", "Give a row the same bits whatever it is batched with.")
    ] = False,
    log_format: Annotated[Literal["text", "json"], flag("log-format", "Of stderr.")] = "text",
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], flag("log-level", "debug has every call.")
    ] = "info",
    selection: Selection,
    limit_flags: LimitFlags,
    tuning_flags: TuningFlags,
    guard: SecurityArgs,
) -> None:
    """Serve grouped GEMMs and MoE layers until SIGTERM or Ctrl-C."""
    if context.args:
        hint = "a flag takes one value at most" if model else "a checkpoint goes after --model"
        raise typer.BadParameter(f"unexpected argument {context.args[0]!r}: {hint}")
    wanted = selection.options()
    if model is None:
        selection.check_needs_no_model()
    logs.configure(log_format == "json", log_level)
    address, metrics_address = Address.parse(listen), Address.parse(metrics)
    tls, access = guard.tls(), guard.access(address, metrics_address)
    address.check_free()

    import uvloop

    from fp4serve_server import app
    from fp4serve_server.cli.startup import open_device
    from fp4serve_server.frontend.shm.socket import claimed
    from fp4serve_server.models.checkpoints.memory import free_bytes
    from fp4serve_server.models.loader import WeightLoader
    from fp4serve_server.models.model import describe_model, load_model, plan_model
    from fp4serve_server.models.registry import Registry
    from fp4serve_server.models.store.folder import opened
    from fp4serve_server.models.store.restore import restore
    from fp4serve_server.observability.http import MetricsServer

    with (
        MetricsServer(metrics_address) as monitor,
        claimed(socket) if socket else contextlib.nullcontext() as listener,
        opened(store) if store else contextlib.nullcontext() as kept,
    ):
        plan = None if model is None else plan_model(model, wanted)
        described = describe_model(plan, wanted) if plan else None
        ready = open_device(device, kernel)
        placement = WeightLoader(ready, kernel, selection.activations, batch_invariant)
        limits = limit_flags.limits(free_bytes(ready))
        layers = load_model(plan, placement, limits) if plan else {}
        registry = Registry(layers, limits.max_resident_bytes)
        del plan  # it describes every tensor
        if kept:
            restore(kept, registry, placement)
        endpoints = app.Endpoints(address, tls, access, monitor, listener)
        holdings = app.Holdings(placement, registry, kept, described)
        tuning = tuning_flags.tuning(on_gpu=ready.type == "cuda")
        uvloop.run(app.serve(endpoints, holdings, limits, tuning))
