"""`fp4serve serve`."""

import contextlib
import dataclasses
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fp4serve_server import logs
from fp4serve_server.cli import guard, options
from fp4serve_server.cli.options import LARGEST, ActivationFormat, Activations, Device, Kernel, flag
from fp4serve_server.limits import GPU_HANG_SECONDS, Limits, Tuning
from fp4serve_server.transports.address import Address

_MICROSECONDS = {"min": 0, "max": 1_000_000}
_COUNT = {"min": 1, "max": 1 << 20}


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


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
    batch_invariant: options.BatchInvariant = False,
    model: Annotated[str | None, flag("model", options.MODEL_MEANING)] = None,
    layers: options.Layers = None,
    experts: options.Experts = None,
    shards: options.Shards = None,
    ordinal: options.Ordinal = None,
    shard_by: options.ShardBy = options.ShardAxis.LAYERS,
    quantize: options.Quantize = False,
    activations: Activations = ActivationFormat.AUTO,
    store: Annotated[
        Path | None, options.safeguard("store", "A folder that keeps uploads across restarts.")
    ] = None,
    log_format: Annotated[LogFormat, flag("log-format", "Of the log, on stderr.")] = LogFormat.TEXT,
    log_level: Annotated[LogLevel, flag("log-level", "debug has every call.")] = LogLevel.INFO,
    max_inflight_bytes: Annotated[
        int, flag("max-inflight-bytes", "Of all unanswered calls.", min=1 << 20, max=LARGEST)
    ] = Limits.max_inflight_bytes,
    max_resident_bytes: Annotated[
        int | None,
        flag("max-resident-bytes", "Of all weights; by default what fits.", min=0, max=LARGEST),
    ] = None,
    max_streams: Annotated[
        int, flag("max-streams", "Open at once.", **_COUNT)
    ] = Limits.max_streams,
    max_uploads: Annotated[int, flag("max-uploads", "In progress.", **_COUNT)] = Limits.max_uploads,
    stall_seconds: Annotated[
        float, options.seconds("stall-seconds", "Give up on a client that stops midway.", 0.1)
    ] = Limits.stall_seconds,
    hang_seconds: Annotated[
        float | None,
        options.seconds("hang-seconds", "Exit if a batch is stuck; 60 on a GPU. 0 is never.", 0),
    ] = None,
    max_message_bytes: options.MaxMessageBytes = Limits.max_message_bytes,
    max_call_bytes: Annotated[
        int, flag("max-call-bytes", "The same, for any other call.", min=1 << 20, max=LARGEST)
    ] = Limits.max_call_bytes,
    max_upload_bytes: Annotated[
        int, flag("max-upload-bytes", "Of all uploads in progress.", min=0, max=LARGEST)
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
    tls_cert: guard.TlsCert = None,
    tls_key: guard.TlsKey = None,
    tls_client_ca: guard.TlsClientCa = None,
    compute_tokens: guard.ComputeTokens = None,
    weights_tokens: guard.WeightsTokens = None,
    allow_unauthenticated: guard.AllowUnauthenticated = False,
    allow_public_metrics: guard.AllowPublicMetrics = False,
) -> None:
    """Serve grouped GEMMs and MoE layers until SIGTERM or Ctrl-C."""
    selection = options.parse_selection(layers, experts, shards, ordinal, shard_by)
    of_a_model = {"layers": layers, "experts": experts, "shards": shards, "quantize": quantize}
    for name, given in of_a_model.items():
        if given and model is None:
            raise typer.BadParameter("it needs --model", param_hint=f"--{name}")
    logs.configure(log_format is LogFormat.JSON, log_level)
    address, metrics_address = Address.parse(listen), Address.parse(metrics)
    files = (tls_cert, tls_key, tls_client_ca, compute_tokens, weights_tokens)
    door = guard.Guard(*files, allow_unauthenticated, allow_public_metrics)
    tls, access = door.tls(), door.access(address, metrics_address)
    address.check_free()  # now, rather than after a build

    import uvloop

    from fp4serve_server import app
    from fp4serve_server.checkpoints.layer_plan import Options
    from fp4serve_server.cli.model import describe_model, load_model, plan_model, room_for_weights
    from fp4serve_server.cli.startup import open_device
    from fp4serve_server.placement import Placement
    from fp4serve_server.registry import Registry
    from fp4serve_server.store.folder import opened
    from fp4serve_server.store.restore import restore
    from fp4serve_server.transports.monitor import Monitor
    from fp4serve_server.transports.unix import claimed

    limits = Limits(
        max_message_bytes=max_message_bytes,
        max_call_bytes=max_call_bytes,
        max_upload_bytes=max_upload_bytes,
        workspace_bytes=workspace_bytes,
        batch_rows=batch_rows,
        batch_bytes=batch_bytes,
        max_inflight_bytes=max_inflight_bytes,
        max_streams=max_streams,
        max_uploads=max_uploads,
        stall_seconds=stall_seconds,
    )
    with (
        Monitor(metrics_address) as monitor,
        claimed(socket) if socket else contextlib.nullcontext() as listener,
        opened(store) if store else contextlib.nullcontext() as kept,
    ):
        wanted = Options(**selection, quantize=quantize, activations=activations.value)
        plan = None if model is None else plan_model(model, wanted)  # before a build, too
        described = describe_model(plan, wanted) if plan else None
        placement = Placement(
            open_device(device, kernel), kernel, activations.value, batch_invariant
        )
        if max_resident_bytes is None:
            max_resident_bytes = room_for_weights(placement.device, limits)
        limits = dataclasses.replace(limits, max_resident_bytes=max_resident_bytes)
        registry = Registry(load_model(plan, placement, limits) if plan else {}, max_resident_bytes)
        del plan  # it describes every tensor
        if kept:
            restore(kept, registry, placement)

        if hang_seconds is None:  # on a CPU, an honest batch can take minutes
            hang_seconds = GPU_HANG_SECONDS if placement.device.type == "cuda" else 0
        waits, sizes = (max_wait_us / 1e6, busy_poll_us / 1e6), (pinned_bytes, region_bytes)
        tuning = Tuning(not no_batching, *waits, not no_graphs, *sizes, hang_seconds)
        endpoints = app.Endpoints(address, tls, access, monitor, listener)
        holdings = app.Holdings(placement, registry, kept, described)
        uvloop.run(app.serve(endpoints, holdings, limits, tuning))
