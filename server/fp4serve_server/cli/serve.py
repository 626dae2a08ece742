"""`fp4serve serve`."""

import contextlib
import logging
from pathlib import Path
from typing import Annotated

import typer

from fp4serve_server.cli import options
from fp4serve_server.cli.options import LARGEST, ActivationFormat, Activations, Device, Kernel, flag
from fp4serve_server.limits import Limits, Tuning
from fp4serve_server.transports.address import Address

_MICROSECONDS = {"min": 0, "max": 1_000_000}


def serve(
    listen: Annotated[
        str, flag("listen", "HOST:PORT for gRPC. Port 0 takes a free one.")
    ] = "127.0.0.1:50051",
    metrics: Annotated[
        str, flag("metrics", "HOST:PORT for /metrics, /livez and /readyz.")
    ] = "127.0.0.1:8451",
    socket: Annotated[
        Path | None, flag("socket", "A unix socket, for clients on this host to share memory.")
    ] = None,
    device: Device = "auto",
    kernel: Kernel = None,
    model: Annotated[str | None, flag("model", options.MODEL_MEANING)] = None,
    layers: options.Layers = None,
    experts: options.Experts = None,
    quantize: options.Quantize = False,
    activations: Activations = ActivationFormat.AUTO,
    max_message_bytes: options.MaxMessageBytes = Limits.max_message_bytes,
    max_call_bytes: Annotated[
        int, flag("max-call-bytes", "The same, for any other call.", min=1 << 20, max=LARGEST)
    ] = Limits.max_call_bytes,
    max_upload_bytes: Annotated[
        int, flag("max-upload-bytes", "Of one weight set or layer.", min=0, max=LARGEST)
    ] = Limits.max_upload_bytes,
    workspace_bytes: options.WorkspaceBytes = Limits.workspace_bytes,
    batch_rows: Annotated[
        int, flag("batch-rows", "Rows or tokens in a batch.", min=1, max=1 << 20)
    ] = Limits.batch_rows,
    batch_bytes: options.BatchBytes = Limits.batch_bytes,
    no_batching: Annotated[bool, flag("no-batching", "Launch each call by itself.")] = False,
    max_wait_us: Annotated[
        int, flag("max-wait-us", "How long a free device waits for more calls.", **_MICROSECONDS)
    ] = 0,
    busy_poll_us: Annotated[
        int, flag("busy-poll-us", "How long to poll for work before sleeping.", **_MICROSECONDS)
    ] = 0,
    no_graphs: Annotated[bool, flag("no-graphs", "Replay no CUDA graphs.")] = False,
    pinned_bytes: Annotated[
        int, flag("pinned-bytes", "Host memory pinned for calls over gRPC.", min=0, max=LARGEST)
    ] = Tuning.pinned_bytes,
    region_bytes: Annotated[
        int, flag("region-bytes", "Shared with each client on --socket.", min=1 << 20, max=LARGEST)
    ] = Tuning.region_bytes,
) -> None:
    """Serve grouped GEMMs and MoE layers until SIGTERM or Ctrl-C."""
    selection = options.parse_layers(layers), options.parse_experts(experts)
    for name, given in {"--layers": layers, "--experts": experts, "--quantize": quantize}.items():
        if given and model is None:
            raise typer.BadParameter("it needs --model", param_hint=name)
    address, metrics_address = Address.parse(listen), Address.parse(metrics)
    address.check_free()  # now, rather than after a build

    import uvloop

    from fp4serve_server import app
    from fp4serve_server.checkpoints.layer_plan import Options
    from fp4serve_server.cli.model import load_model, plan_model
    from fp4serve_server.cli.startup import open_device
    from fp4serve_server.placement import Placement
    from fp4serve_server.transports.monitor import Monitor
    from fp4serve_server.transports.unix import claimed

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("fp4serve_server", "fp4serve_kernels.qualification"):
        logging.getLogger(package).setLevel(logging.INFO)
    sizes = (max_message_bytes, max_call_bytes, max_upload_bytes, workspace_bytes)
    limits = Limits(*sizes, batch_rows, batch_bytes)
    waits = (max_wait_us / 1e6, busy_poll_us / 1e6)
    tuning = Tuning(not no_batching, *waits, not no_graphs, pinned_bytes, region_bytes)
    same_host = claimed(socket) if socket else contextlib.nullcontext()
    with Monitor(metrics_address) as monitor, same_host as listener:
        wanted = Options(*selection, quantize, activations.value)
        plan = None if model is None else plan_model(model, wanted)  # before a build, too
        placement = Placement(open_device(device, kernel), kernel, activations.value)
        residents = {} if plan is None else load_model(plan, placement, limits)
        del plan  # it describes every tensor
        endpoints = app.Endpoints(address, monitor, listener)
        uvloop.run(app.serve(endpoints, placement, residents, limits, tuning))
