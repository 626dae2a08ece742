"""Times each way of calling a bound layer, beside `Client.moe`, at sizes that have no target."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from bound import FEW_CALLS, LAYERS, eagerly, in_a_graph, random_call, random_layer
from mps import mps

from fp4serve_client import Client
from fp4serve_kernels import moe, prepare
from fp4serve_server.cli.local import LocalServer

CASES = [(2048, 3), (2048, 200), (7168, 50), (2048, 3000)]
GRAPH_CALLS = 8


def measure(whole: Client, sharded: Client, hidden: int, tokens: int) -> dict[str, float]:
    name, calls = str(hidden), [random_call(hidden, tokens) for _ in range(GRAPH_CALLS)]
    few = calls[:FEW_CALLS]
    on_cpu = [(x.cpu(), ids.cpu(), weights.cpu()) for x, ids, weights in few]
    bind = partial(whole.bind, name, max_tokens=tokens)
    experts = bind()
    torch.compiler.reset()
    compiled = torch.compile(lambda *call: experts(*call), fullgraph=True)
    return {
        "Graph, `device`": in_a_graph(experts, calls)[0],
        "Graph, `host`": in_a_graph(bind(memory="host"), calls)[0],
        "Eager": eagerly(experts, few),
        "`torch.compile`": eagerly(compiled, few),
        "`Client.moe`": eagerly(partial(whole.moe, name), few),
        "CPU tensors": eagerly(bind(device="cpu"), on_cpu),
        "CPU tensors, `Client.moe`": eagerly(partial(whole.moe, name), on_cpu),
        "Two shards, graph": in_a_graph(sharded.bind(name, max_tokens=tokens), calls)[0],
        "Two shards, `Client.moe`": eagerly(partial(sharded.moe, name), few),
    }


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        mps(Path(folder)),
        LocalServer("cuda", None, "--socket", f"{folder}/whole") as server,
        LocalServer("cuda", None, "--socket", f"{folder}/0") as first,
        LocalServer("cuda", None, "--socket", f"{folder}/1") as second,
        Client(server.address) as whole,
        Client([first.address, second.address]) as sharded,
    ):
        prepared = {}
        for hidden in LAYERS:
            layer = random_layer(hidden, has_input_scales=False)
            prepared[hidden] = prepare(layer)
            for client in (whole, sharded):
                client.put_weights(str(hidden), layer)
        columns = []
        for hidden, tokens in CASES:
            calls = [random_call(hidden, tokens) for _ in range(GRAPH_CALLS)]
            in_process = partial(moe, prepared[hidden])
            alone = {
                "In-process, graph": in_a_graph(in_process, calls)[0],
                "In-process, eager": eagerly(in_process, calls[:FEW_CALLS]),
            }
            columns.append(alone | measure(whole, sharded, hidden, tokens))
        print(f"{torch.cuda.get_device_name()}. Each figure is a whole call, in µs.")
    print("H, tokens", *(f"{hidden}, {tokens:,}" for hidden, tokens in CASES), sep=" | ")
    for row in columns[0]:
        print(row, *(f"{column[row]:,.0f}" for column in columns), sep=" | ")


if __name__ == "__main__":
    main()
