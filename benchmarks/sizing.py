"""Measure one layer of three models, whole and in shards, for the manual's sizing table.

All the servers take turns on one GPU. The client's tensors are on the host, so it takes no turn.
"""

import contextlib
import itertools
import time
from collections.abc import Sequence

import torch
from prometheus_client.parser import text_string_to_metric_families
from torch import Tensor
from transport import POLLING, serving

from fp4serve_client import Client, MoELayer, Transport
from fp4serve_kernels.runtime import check_roughly, random_nvfp4
from fp4serve_server.cli.bench.load import Job, run_client, summarize
from fp4serve_server.cli.bench.shapes import MoEShape
from fp4serve_server.cli.bench.workloads import Workload
from fp4serve_server.cli.local import NO_CREDENTIALS, LocalServer

SHARDS = 4
TOKENS = (1, 32)
CALLS = 300
WARM_UP_CALLS = 50
TRANSPORTS: tuple[Transport, ...] = ("stream", "shared")

# Each model has this many MoE layers of this shape.
MODELS = {
    "Qwen3-235B-A22B": (94, MoEShape(1, 128, 8, 4096, 1536)),
    "DeepSeek-V3": (58, MoEShape(1, 256, 8, 7168, 2048)),
    "Kimi-K2": (60, MoEShape(1, 384, 8, 7168, 2048)),
}


def upload(clients: Sequence[Client], shape: MoEShape) -> int:
    """Upload a random layer in shards, and whole to the first server. Return the whole's bytes."""
    _, experts, _, hidden, intermediate, _ = shape
    gate, up = (random_nvfp4(experts, intermediate, hidden, device="cuda") for _ in range(2))
    down = random_nvfp4(experts, hidden, intermediate, device="cuda")
    for index, client in enumerate(clients):
        part = slice(index * experts // SHARDS, (index + 1) * experts // SHARDS)
        shard = MoELayer(gate=gate[part], up=up[part], down=down[part], first_expert=part.start)
        client.put_weights("shards", shard)
    return clients[0].put_weights("whole", MoELayer(gate=gate, up=up, down=down)).resident_bytes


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
    servers: Sequence[LocalServer], workload: Workload, transport: Transport, layers: int
) -> Tensor:
    """Print the figures, and return one result. Any servers get the same tokens and routing."""
    tokens = workload.rows
    torch.manual_seed(tokens)
    address = ",".join(server.address for server in servers)
    job = Job(address, workload, transport, warm_up_calls=WARM_UP_CALLS, min_calls=CALLS)
    before = wire_bytes(servers)
    summary = summarize([run_client(job, seconds=0, start=time.monotonic())])
    per_token = (wire_bytes(servers) - before) / (WARM_UP_CALLS + CALLS) / tokens
    call = summary["round_trip"]["p50"]
    print(
        f"  {transport}, {tokens:2} tokens, {len(servers)} servers: a layer {call:5.0f} µs, "
        f"slowest kernels {summary['stages']['kernel']:5.0f}, {per_token / 1e3:5.1f} kB a token; "
        f"all layers {call * layers / 1e3:4.0f} ms and {per_token * layers / 1e6:4.1f} MB",
        flush=True,
    )
    with Client(address, transport=transport, credentials=NO_CREDENTIALS) as client:
        return next(workload.calls(client))().double()


def main() -> None:
    print(torch.cuda.get_device_name())
    torch.set_num_threads(1)  # Otherwise torch's threads would spin on the servers' cores.
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(serving(*POLLING)) for _ in range(SHARDS)]
        servers, clients = zip(*started, strict=True)
        for title, (layers, shape) in MODELS.items():
            print(f"{title}: {upload(clients, shape) * layers / 1e9:.0f} GB")
            for transport, tokens in itertools.product(TRANSPORTS, TOKENS):
                batch = shape._replace(tokens=tokens)
                whole = measure(servers[:1], Workload("whole", batch), transport, layers)
                in_shards = measure(servers, Workload("shards", batch), transport, layers)
                check_roughly(in_shards, whole, title)


if __name__ == "__main__":
    main()
