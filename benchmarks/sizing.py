"""Measures one layer of three models, whole and in shards, for the manual's sizing table.

Run by `make bench-sizing`. All the servers share this machine's one GPU, and take turns on it.
The client's tensors are on the host, or it would have to take turns too.
"""

import contextlib
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from prometheus_client.parser import text_string_to_metric_families
from torch import Tensor

from fp4serve_client import Client, MoELayer, NVFP4Tensor, Report, Transport
from fp4serve_kernels.runtime import check_roughly, random_nvfp4
from fp4serve_server.cli.local import NO_CREDENTIALS, LocalServer

SHARDS, BATCHES, CALLS, WARM_UP = 4, (1, 32), 300, 50
TRANSPORTS: tuple[Transport, ...] = ("stream", "shared")


class Model(NamedTuple):
    layers: int
    experts: int
    top_k: int
    hidden: int
    inner: int


MODELS = {
    "Qwen3-235B-A22B": Model(94, 128, 8, 4096, 1536),
    "DeepSeek-V3": Model(58, 256, 8, 7168, 2048),
    "Kimi-K2": Model(60, 384, 8, 7168, 2048),
}


def upload(servers: Sequence[LocalServer], name: str, matrices: dict[str, NVFP4Tensor]) -> int:
    """Returns the bytes that the shards occupy."""
    each, resident_bytes = matrices["up"].shape[0] // len(servers), 0
    for index, server in enumerate(servers):
        first = index * each
        share = {role: w[first : first + each] for role, w in matrices.items()}
        with Client(server.address, credentials=NO_CREDENTIALS) as client:
            layer = MoELayer(**share, first_expert=first)
            resident_bytes += client.put_weights(name, layer).resident_bytes
    return resident_bytes


def wire_bytes(servers: Sequence[LocalServer]) -> float:
    return sum(
        sample.value
        for server in servers
        for family in text_string_to_metric_families(server.scrape())
        for sample in family.samples
        if family.name in ("fp4serve_received_bytes", "fp4serve_sent_bytes")
        and sample.labels["operation"] == "moe"
    )


def measure(
    servers: Sequence[LocalServer], name: str, model: Model, tokens: int, transport: Transport
) -> Tensor:
    """Returns the last result. Routing is uniform, and the same for any servers."""
    torch.manual_seed(tokens)
    x = (torch.randn(tokens, model.hidden) / math.sqrt(model.hidden)).bfloat16()
    weights, ids = torch.rand(WARM_UP + CALLS, tokens, model.experts).topk(model.top_k)
    reports: list[Report] = []
    seconds, kernels, before = [], [], wire_bytes(servers)
    addresses = ",".join(server.address for server in servers)
    with Client(
        addresses, transport=transport, on_report=reports.append, credentials=NO_CREDENTIALS
    ) as client:
        for routing in zip(ids, weights, strict=True):
            reports.clear()
            started = time.perf_counter()
            out = client.moe(name, x, *routing)
            seconds.append(time.perf_counter() - started)
            kernels.append(max(report.timings.kernel for report in reports))
    call, kernel = (statistics.median(each[WARM_UP:]) for each in (seconds, kernels))
    per_token = (wire_bytes(servers) - before) / len(seconds) / tokens
    print(
        f"  {transport}, {tokens:2} tokens, {len(servers)} servers: a layer {call * 1e6:5.0f} µs, "
        f"slowest kernels {kernel * 1e6:5.0f}, {per_token / 1e3:5.1f} kB a token; all layers "
        f"{call * model.layers * 1e3:4.0f} ms and {per_token * model.layers / 1e6:4.1f} MB",
        flush=True,
    )
    return out


def main() -> None:
    print(torch.cuda.get_device_name())
    torch.set_num_threads(1)  # or they would spin on the servers' cores
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        flags = (("--busy-poll-us", "5000", "--socket", f"{folder}/{n}") for n in range(SHARDS))
        servers = [stack.enter_context(LocalServer("cuda", None, *each)) for each in flags]
        for title, model in MODELS.items():
            _, experts, _, hidden, inner = model
            shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
            matrices = {r: random_nvfp4(experts, *it, device="cuda") for r, it in shapes.items()}
            upload(servers, "shards", matrices)
            print(f"{title}: {upload(servers[:1], 'whole', matrices) * model.layers / 1e9:.0f} GB")
            for transport, tokens in itertools.product(TRANSPORTS, BATCHES):
                whole = measure(servers[:1], "whole", model, tokens, transport)
                in_shards = measure(servers, "shards", model, tokens, transport)
                check_roughly(in_shards, whole.double(), title)


if __name__ == "__main__":
    main()
