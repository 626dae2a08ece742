"""`fp4serve serve`."""

import asyncio
import logging
from typing import Annotated

from fp4serve_proto import MAX_MESSAGE_BYTES
from fp4serve_server.cli.options import ActivationFormat, Activations, Device, Kernel, flag
from fp4serve_server.limits import Limits
from fp4serve_server.transports.address import Address

_MESSAGE_BYTES = {"min": 2 << 20, "max": MAX_MESSAGE_BYTES}  # the least has room for a chunk


def serve(
    listen: Annotated[
        str, flag("listen", "HOST:PORT for gRPC. Port 0 takes a free one.")
    ] = "127.0.0.1:50051",
    metrics: Annotated[
        str, flag("metrics", "HOST:PORT for /metrics, /livez and /readyz.")
    ] = "127.0.0.1:8451",
    device: Device = "auto",
    kernel: Kernel = None,
    activations: Activations = ActivationFormat.AUTO,
    max_message_bytes: Annotated[
        int, flag("max-message-bytes", "Of a request, and of its results.", **_MESSAGE_BYTES)
    ] = Limits.max_message_bytes,
    max_upload_bytes: Annotated[
        int, flag("max-upload-bytes", "Of one weight set or layer.", min=0, max=2**63 - 1)
    ] = Limits.max_upload_bytes,
    workspace_bytes: Annotated[
        int, flag("workspace-bytes", "Larger calls of a layer run in slices.", min=1 << 20)
    ] = Limits.workspace_bytes,
) -> None:
    """Serve grouped GEMMs and MoE layers until SIGTERM or Ctrl-C."""
    address, metrics_address = Address.parse(listen), Address.parse(metrics)
    address.check_free()  # now, rather than after a build

    from fp4serve_server import app
    from fp4serve_server.cli.startup import open_device
    from fp4serve_server.placement import Placement
    from fp4serve_server.transports.monitor import Monitor

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("fp4serve_server", "fp4serve_kernels.qualification"):
        logging.getLogger(package).setLevel(logging.INFO)
    limits = Limits(max_message_bytes, max_upload_bytes, workspace_bytes)
    with Monitor(metrics_address) as monitor:
        placement = Placement(open_device(device, kernel), kernel, activations.value)
        asyncio.run(app.serve(address, monitor, placement, {}, limits))
