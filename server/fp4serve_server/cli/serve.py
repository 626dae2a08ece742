"""`fp4serve serve`."""

import asyncio
import logging
from typing import Annotated

import typer

from fp4serve_server.cli import options
from fp4serve_server.cli.options import ActivationFormat, Activations, Device, Kernel, flag
from fp4serve_server.limits import Limits
from fp4serve_server.transports.address import Address


def serve(
    listen: Annotated[
        str, flag("listen", "HOST:PORT for gRPC. Port 0 takes a free one.")
    ] = "127.0.0.1:50051",
    metrics: Annotated[
        str, flag("metrics", "HOST:PORT for /metrics, /livez and /readyz.")
    ] = "127.0.0.1:8451",
    device: Device = "auto",
    kernel: Kernel = None,
    model: Annotated[str | None, flag("model", options.MODEL_MEANING)] = None,
    layers: options.Layers = None,
    experts: options.Experts = None,
    quantize: options.Quantize = False,
    activations: Activations = ActivationFormat.AUTO,
    max_message_bytes: options.MaxMessageBytes = Limits.max_message_bytes,
    max_upload_bytes: Annotated[
        int, flag("max-upload-bytes", "Of one weight set or layer.", min=0, max=2**63 - 1)
    ] = Limits.max_upload_bytes,
    workspace_bytes: options.WorkspaceBytes = Limits.workspace_bytes,
) -> None:
    """Serve grouped GEMMs and MoE layers until SIGTERM or Ctrl-C."""
    selection = options.parse_layers(layers), options.parse_experts(experts)
    for name, given in {"--layers": layers, "--experts": experts, "--quantize": quantize}.items():
        if given and model is None:
            raise typer.BadParameter("it needs --model", param_hint=name)
    address, metrics_address = Address.parse(listen), Address.parse(metrics)
    address.check_free()  # now, rather than after a build

    from fp4serve_server import app
    from fp4serve_server.checkpoints.layer_plan import Options
    from fp4serve_server.cli.model import load_model, plan_model
    from fp4serve_server.cli.startup import open_device
    from fp4serve_server.placement import Placement
    from fp4serve_server.transports.monitor import Monitor

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("fp4serve_server", "fp4serve_kernels.qualification"):
        logging.getLogger(package).setLevel(logging.INFO)
    limits = Limits(max_message_bytes, max_upload_bytes, workspace_bytes)
    with Monitor(metrics_address) as monitor:
        wanted = Options(*selection, quantize, activations.value)
        plan = None if model is None else plan_model(model, wanted)  # before a build, too
        placement = Placement(open_device(device, kernel), kernel, activations.value)
        residents = {} if plan is None else load_model(plan, placement, limits)
        del plan  # it describes every tensor
        asyncio.run(app.serve(address, monitor, placement, residents, limits))
