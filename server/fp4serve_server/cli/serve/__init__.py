"""`fp4serve serve` checks all that it can before the slow work of building and loading."""

import contextlib
from pathlib import Path
from typing import Annotated, Literal

import typer

from fp4serve_proto.wire.addresses import DEFAULT_ADDRESS
from fp4serve_server.address import DEFAULT_METRICS, Address
from fp4serve_server.cli.options import Device, Kernel, flag
from fp4serve_server.cli.selection import MODEL_HELP, Selection
from fp4serve_server.cli.serve.capacity import LimitArgs, TuningArgs
from fp4serve_server.cli.serve.security import SecurityArgs
from fp4serve_server.cli.serve.store import StoreArgs
from fp4serve_server.errors import as_startup_error
from fp4serve_server.observability import logs


def serve(
    context: typer.Context,
    *,
    model: Annotated[str | None, flag(MODEL_HELP)] = None,
    listen: Annotated[
        str, flag("Serve gRPC on this HOST:PORT. Port 0 takes a free one.")
    ] = DEFAULT_ADDRESS,
    metrics: Annotated[
        str, flag("Serve /metrics, /livez and /readyz on this HOST:PORT.")
    ] = DEFAULT_METRICS,
    socket: Annotated[
        Path | None, flag("Offer shared memory to clients through this unix socket.")
    ] = None,
    device: Device = "auto",
    kernel: Kernel = None,
    batch_invariant: Annotated[bool, flag("Give a row the same bits in any batch.")] = False,
    log_format: Annotated[Literal["text", "json"], flag("Log to stderr in this format.")] = "text",
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        flag("Log events from this level up; debug logs every call."),
    ] = "info",
    selection: Selection,
    store_args: StoreArgs,
    limit_args: LimitArgs,
    tuning_args: TuningArgs,
    security: SecurityArgs,
) -> None:
    """Serve grouped GEMMs and MoE layers until SIGTERM or Ctrl-C."""
    if context.args:
        hint = "a flag takes one value at most" if model else "a checkpoint goes after --model"
        raise typer.BadParameter(f"unexpected argument {context.args[0]!r}: {hint}")
    options = selection.options()
    if model is None:
        selection.check_needs_no_model()
    store_args = store_args.reconciled(context)
    logs.configure(log_format == "json", log_level)
    address = Address.parse(listen)
    metrics_address = Address.parse(metrics)
    tls = security.tls()
    auth = security.authenticator(address, metrics_address)
    address.check_free()

    import uvloop

    from fp4serve_kernels.runtime import has_fp4_tensor_cores, resolve_device
    from fp4serve_server import app
    from fp4serve_server.cli.startup import open_device
    from fp4serve_server.frontend.socket_paths import bind_sockets
    from fp4serve_server.models.checkpoints.memory import free_bytes
    from fp4serve_server.models.loader import WeightLoader
    from fp4serve_server.models.manager import WeightManager
    from fp4serve_server.models.model import describe_model, load_model, plan_model
    from fp4serve_server.models.registry import Registry
    from fp4serve_server.observability.http import MetricsServer

    with (
        MetricsServer(metrics_address) as http,
        address.with_port() as address,
        bind_sockets(socket) if socket else contextlib.nullcontext(()) as unix_sockets,
        store_args.open(address) as opened_store,
    ):
        with as_startup_error():
            has_cores = has_fp4_tensor_cores(resolve_device(device))
        options = options._replace(has_fp4_tensor_cores=has_cores)
        plan = None if model is None else plan_model(model, options)
        described = describe_model(plan, options) if plan else None
        opened_device = open_device(device, kernel)
        loader = WeightLoader(opened_device, kernel, selection.activations, batch_invariant)
        limits = limit_args.limits(free_bytes(opened_device))
        layers = load_model(plan, loader, limits) if plan else {}
        del plan  # It is large, since it describes every tensor.
        registry = Registry(layers, limits.max_resident_bytes)
        weights = WeightManager(registry, loader, opened_store)
        weights.restore()
        listeners = app.Listeners(address, tls, auth, http, unix_sockets)
        tuning = tuning_args.tuning(on_gpu=opened_device.type == "cuda")
        uvloop.run(app.serve(listeners, weights, described, limits, tuning))
