"""Which batches get a CUDA graph, and what happens to one that cannot have it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fp4serve_client import Client
from fp4serve_server.engine.buffers import GpuLane
from fp4serve_server.engine.graph_runner import Graphs
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.reference import Product
from tests.support.server import serving


def test_more_shapes_than_fit_seldom_displace_each_other_but_a_new_favourite_does():
    graphs, lane = Graphs(1), Mock(GpuLane, is_borrowing=False)
    resident = SimpleNamespace(graphs={}, sighted={})
    found = [graphs.find(resident, lane, shape, 0) for shape in [*range(100)] * 50]
    assert len({id(replay) for replay in found if replay}) == 64
    assert any(graphs.find(resident, lane, "new", 0) for _ in range(100))
    assert len(resident.graphs) == 64


def test_a_displaced_graph_is_let_go_of_by_whatever_still_refers_to_it():
    graphs, lane = Graphs(1), Mock(GpuLane, is_borrowing=False)
    resident = SimpleNamespace(graphs={}, sighted={})
    oldest, second, *_ = [
        [graphs.find(resident, lane, shape, 0) for _ in range(3)][-1] for shape in range(64)
    ]
    oldest.graph = oldest.handle = second.graph = second.handle = 1
    assert any(graphs.find(resident, lane, "new", 0) for _ in range(100))
    assert (oldest.graph, oldest.handle, second.graph, second.handle) == (None, 0, 1, 1)


@pytest.mark.gpu
def test_a_shape_whose_capture_fails_is_served_without_a_graph(monkeypatch, tmp_path):
    planted = """if 1:
        import torch
        from fp4serve_server.engine.graph_runner import Graphs
        def capture(self, replay, launch, real=Graphs.capture):
            def fail():
                launch()
                raise torch.OutOfMemoryError("planted")
            real(self, replay, fail)
        Graphs.capture = capture
    """
    run_in_children(monkeypatch, tmp_path, planted)
    w, layer = random_nvfp4(8, 32), random_layer(4, 32, 16)
    with serving("cuda") as server, Client(server.address) as client:
        client.put_weights("w", w)
        client.put_weights("layer", layer)
        for _ in range(10):
            a, given = random_rows(3, 32), random_call(5, layer)
            Product(a, w, [3]).check(client.grouped_gemm(a, "w", [3]))
            LayerOutput(layer, *given).check(client.moe("layer", *given))
        assert server.log().count("without a graph: planted") == 2
