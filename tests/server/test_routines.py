"""A form that keeps coming alone is launched by its last plan, wherever each call's bytes lie."""

import ctypes

import pytest
import torch

from fp4serve_client import Client, NVFP4Tensor, quantize
from fp4serve_server.engine.buffers import Lane
from tests.server.test_batcher import call_of
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.layers import LayerOutput, identity_layer, random_call, random_layer
from tests.support.server import TRANSPORTS, Scrape, serving


def test_a_plan_moves_the_bytes_of_the_call_that_follows_it():
    lane, memory = Lane(torch.device("cpu"), 4096), torch.randint(256, (4, 512), dtype=torch.uint8)
    first, second = call_of(("w", [3])), call_of(("w", [3]))
    first.payload, first.results, second.payload, second.results = map(
        torch.Tensor.data_ptr, memory
    )
    (task,), before = first.tasks, memory.clone()
    task.values, task.scales, task.scale_width, task.out = 64, 16, 2, 32

    lane.begin(1024, True)
    values, scales = lane.send_rows([(first, task)])
    notes = lane.send_notes(b"first")
    lane.receive_results([(first, task)], values)
    plan = lane.plan_of(first)
    lane.begin(1024, True)
    lane.send_notes(b"another batch")
    lane.follow(plan, second, b"later", True)
    lane.copy_in()
    lane.copy_out()

    assert ctypes.string_at(notes, 5) == b"later"
    assert list(ctypes.string_at(scales, 6)) == memory[2, 16:22].tolist()
    before[3, 32:128] = before[2, 64:160]
    assert torch.equal(memory, before)


@pytest.mark.parametrize("fp4", [False, True], ids=["16bit", "fp4"])
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_one_form_from_every_transport_between_other_batches(server, client, fp4, packed):
    client.put_weights("layer", layer := random_layer(8, 64, 32, fp4=fp4))
    other, kept = (random_rows(40, 32), random_nvfp4(8, 32), [40]), []
    for transport in TRANSPORTS * 2:
        with Client(server.address, transport=transport) as caller:
            for turn in range(6):
                x, *routing = random_call(31, layer)
                if packed:
                    x = quantize(x)
                    x = NVFP4Tensor(x.data, x.scales, 1 / 512)
                kept.append((LayerOutput(layer, x, *routing), caller.moe("layer", x, *routing)))
                if turn % 2:
                    caller.grouped_gemm(*other)
    for expected, out in kept:
        expected.check(out)


def test_each_repeat_counts_its_own_clipped_blocks(server, client):
    client.put_weights("layer", identity_layer(1, input_scale=1.0, down_input_scale=1.0))
    routing, clipped = (torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1)), 0
    for large in [*range(9), 0]:
        x = torch.ones(8, 16).bfloat16()
        x[:large] = 6000
        client.moe("layer", x, *routing)
        clipped += large
        assert Scrape(server).total("clipped_blocks_total", input="x") == clipped


@pytest.mark.gpu
def test_only_whole_calls_repeat_and_only_while_their_graph_lasts(monkeypatch, tmp_path):
    planted = """if 1:
        import sys
        from fp4serve_server.engine import moe
        from fp4serve_server.engine import graph_runner
        graph_runner._MOST_GRAPHS, graph_runner._SIGHTINGS_TO_DISPLACE = 1, 3
        def repeat(*arguments, real=moe.LayerLauncher.repeat):
            print("repeating", file=sys.stderr, flush=True)
            return real(*arguments)
        moe.LayerLauncher.repeat = repeat
    """
    run_in_children(monkeypatch, tmp_path, planted)
    layer, repeats = random_layer(4, 32, 16), []
    with serving("cuda", "--batch-rows", "8") as server, Client(server.address) as client:
        client.put_weights("layer", layer)
        for tokens in (5, 6, 5, 16):
            before = server.log().count("repeating")
            for _ in range(5):
                given = random_call(tokens, layer)
                LayerOutput(layer, *given).check(client.moe("layer", *given))
            repeats.append(server.log().count("repeating") - before)
    assert repeats == [2, 2, 2, 0]
