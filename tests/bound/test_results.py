"""A bound layer gives the bits of the in-process call, by each path and however it is called."""

import asyncio
import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp4serve_client import AsyncClient, Client
from fp4serve_client._bound import layer as layer_module
from tests.support.bound import (
    EXPERTS,
    HIDDEN,
    INVARIANT,
    captured,
    in_process,
    layers,
    padded_call,
    upload,
)
from tests.support.inputs import random_nvfp4
from tests.support.layers import LayerOutput, random_call
from tests.support.server import Scrape, refused, serving

PATHS = ["device", "host", "relay"]


@pytest.fixture(scope="module")
def clients(device):
    """Each layer has a client that shares memory with its server, and one that does not."""
    flags = *INVARIANT, "--batch-rows", "64"
    with (
        serving(device, *flags, "--activations", "16bit") as wide,
        serving(device, *flags, "--activations", "fp4") as narrow,
    ):
        upload(wide.address, "plain", "other")
        upload(narrow.address, "w4a4", "llama")
        both = [wide.address, narrow.address]
        with Client(both) as direct, Client(both, transport="stream") as remote:
            direct.servers = wide, narrow
            yield direct, remote
            direct.check()
            remote.check()


@pytest.fixture(params=PATHS)
def bind(request, clients, device):
    path = request.param
    if path == "device" and device == "cpu":
        pytest.skip("needs a CUDA GPU")

    def bind(name, max_tokens=16):
        memory = "host" if path == "host" else "auto"
        client = clients[path == "relay"]
        bound = client.bind(name, max_tokens=max_tokens, device=device, memory=memory)
        assert bound.path == path
        return bound

    return bind


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("needs a CUDA GPU")
    return device


def check(name, call, out):
    assert (out.dtype, out.device) == (call[0].dtype, call[0].device)
    assert torch.equal(out, in_process(name, *call))


@pytest.mark.parametrize("name", layers())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_call_has_the_bits_of_the_in_process_one(bind, device, name, dtype):
    experts = bind(name)
    for tokens, top_k in [(1, 1), (5, 1), (3, 2), (16, 8), (0, 2)]:
        call = padded_call(tokens, device, top_k, dtype)
        check(name, call, experts(*call))


def test_a_call_matches_the_float64_reference(bind, device):
    call = random_call(12, layers()["plain"], device=device)
    LayerOutput(layers()["plain"], *call).check(bind("plain")(*call))


@pytest.mark.parametrize("name", ["plain", "w4a4"])
@pytest.mark.parametrize(("max_tokens", "tokens"), [(16, 17), (16, 150), (200, 150)])
def test_a_long_input_goes_in_slices(bind, device, name, max_tokens, tokens):
    call = padded_call(tokens, device)
    check(name, call, bind(name, max_tokens)(*call))


def test_a_token_may_have_a_thousand_slots(bind, device):
    x, _, _ = random_call(3, layers()["other"], device=device)
    call = x, torch.randint(-1, EXPERTS, (3, 1024), device=device), torch.rand(3, 1024).to(device)
    check("other", call, bind("other", 1)(*call))


def test_arguments_may_be_strided_and_of_any_routing_dtype(bind, device):
    experts = bind("w4a4")
    x, ids, weights = padded_call(12, device, 4)
    for id_type, weight_type in [(torch.int32, torch.float16), (torch.int64, torch.bfloat16)]:
        call = x.T.contiguous().T[1:], ids.to(id_type)[1:, :3], weights.to(weight_type)[1:, 1:]
        check("w4a4", call, experts(*call))


@pytest.mark.parametrize("name", layers())
@pytest.mark.parametrize("top_k", [1, 2])
def test_an_unknown_id_makes_only_its_token_nan(bind, device, name, top_k):
    x, ids, weights = random_call(6, layers()[name], top_k, device)
    expected = in_process(name, x, ids, weights)
    ids[:3, -1] = torch.tensor([EXPERTS, -2, 2**32 + 1])
    out = bind(name)(x, ids, weights)
    assert out[:3].isnan().all()
    assert torch.equal(out[3:], expected[3:])


def test_more_calls_than_slots_may_be_in_flight_and_end_in_any_order(bind, device):
    bound = {name: bind(name) for name in ("plain", "w4a4", "other")}
    calls = [(name, padded_call(tokens, device)) for name in bound for tokens in (2, 20, 7)]
    pending = []
    for name, call in calls:
        given = [tensor.clone() for tensor in call]
        pending.append(bound[name].send(*given))
        for tensor in given:
            tensor.zero_()
    for index in torch.randperm(len(calls)).tolist():
        check(*calls[index], pending[index].wait())
        assert pending[index].wait() is pending[index].wait()


def test_threads_may_share_a_layer(bind, device):
    experts, calls = bind("plain"), [padded_call(1 + index % 20, device) for index in range(48)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda call: experts(*call), calls))
    for call, out in zip(calls, results, strict=True):
        check("plain", call, out)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.cxx)])
def test_torch_compile_holds_calls_in_one_graph(clients, device, backend):
    first, second = (clients[0].bind(it, max_tokens=16, device=device) for it in ("plain", "other"))

    def block(x, ids, weights):
        pending = first.send(x, ids, weights)
        shared = second(x * 2, ids, weights)
        return pending.wait(), shared

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for tokens in (4, 9, 40):
        x, *routing = call = padded_call(tokens, device)
        routed, shared = compiled(*call)
        check("plain", call, routed)
        check("other", (x * 2, *routing), shared)


def test_compiled_code_may_be_replayed_as_a_graph(clients, gpu):
    bound = {name: clients[0].bind(name, max_tokens=16) for name in ("plain", "other")}
    compiled = torch.compile(lambda f, *it: f(*it) * 2, fullgraph=True, mode="reduce-overhead")
    for name in [*bound] * 5:
        call = padded_call(8, gpu)
        check(name, call, compiled(bound[name], *call) / 2)


def test_blocks_that_differ_only_in_their_layers_are_compiled_once(clients, device):
    class Block(torch.nn.Module):
        def __init__(self, name):
            super().__init__()
            self.experts = clients[0].bind(name, max_tokens=16, device=device)

        def forward(self, *call):
            return self.experts(*call)

    graphs, call = [], padded_call(4, device)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for name in layers():
        check(name, call, torch.compile(Block(name), fullgraph=True, backend=backend)(*call))
    assert len(graphs) == 1


def test_calls_that_are_never_waited_for_leave_nothing_behind(clients, device):
    experts, call = clients[0].bind("plain", max_tokens=16, device=device), padded_call(4, device)
    torch.compiler.reset()
    for send in (experts.send, torch.compile(lambda *it: experts.send(*it), backend="eager")):
        for _ in range(10):
            send(*call)
    gc.collect()
    assert not layer_module._calls
    check("plain", call, experts(*call))


def test_bindings_that_keep_growing_open_few_mailboxes(clients):
    with Client(clients[0].servers[0].address) as client:
        for tokens in range(30, 100):
            assert client.bind("plain", max_tokens=tokens, device="cpu").path == "host"
        assert len(client._binder._relay._mailboxes) <= 5


def test_a_graph_may_be_replayed_while_an_eager_call_is_in_flight(bind, gpu):
    experts, first, second = bind("plain"), padded_call(70, gpu), padded_call(3, gpu)
    graph, out = captured(lambda: experts(*first))
    pending = [experts.send(*second) for _ in range(2)]
    graph.replay()
    check("plain", first, out)
    for each in pending:
        check("plain", second, each.wait())


def test_a_graph_may_send_and_wait_on_different_streams(bind, gpu):
    experts, call, side = bind("plain"), padded_call(3, gpu), torch.cuda.Stream()

    def block():
        results = []
        for _ in range(4):
            pending = experts.send(*call)
            with torch.cuda.stream(side):
                results.append(pending.wait())
        torch.cuda.current_stream().wait_stream(side)
        return results

    graph, results = captured(block)
    graph.replay()
    for out in results:
        check("plain", call, out)


def test_a_capture_that_is_given_up_returns_its_slots(bind, gpu):
    experts, call = bind("plain"), padded_call(70, gpu)
    for _ in range(3):
        with contextlib.suppress(ZeroDivisionError):
            captured(lambda: (experts.send(*call), 1 / 0))
    graph, out = captured(lambda: experts(*call))
    graph.replay()
    check("plain", call, out)


@pytest.mark.parametrize("name", ["plain", "w4a4"])
@pytest.mark.parametrize("tokens", [1, 16, 70])
def test_each_replay_reads_its_inputs_anew(bind, gpu, name, tokens):
    experts, other, static = bind(name), bind("other"), padded_call(tokens, gpu)

    def block():
        pending = experts.send(*static)
        return other(*static), pending.wait()

    graph, (shared, routed) = captured(block)
    for _ in range(12):
        for tensor, new in zip(static, padded_call(tokens, gpu), strict=True):
            tensor.copy_(new)
        graph.replay()
        check(name, static, routed)
        check("other", static, shared)


@pytest.mark.parametrize("in_graphs", [True, False], ids=["graphs", "eager"])
@pytest.mark.parametrize("sizes", [(16, 3), (70, 50)], ids=["whole", "sliced"])
def test_two_streams_may_share_the_slots(bind, gpu, in_graphs, sizes):
    """A sliced call holds one slot while it waits for another."""
    experts, calls = bind("plain"), [padded_call(tokens, gpu) for tokens in sizes]
    expected = [in_process("plain", *call) for call in calls]
    wrong = torch.zeros(2, dtype=torch.int64, device=gpu)
    steps = [lambda i=i: wrong[i].add_((experts(*calls[i]) != expected[i]).sum()) for i in range(2)]
    for step in steps:  # Loading a kernel would make the streams wait.
        step()
    if in_graphs:
        steps = [captured(step)[0].replay for step in steps]
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda._sleep(50_000_000)  # The streams then start together, with much work queued.
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for _ in range(20):
        for step, stream in zip(steps, streams, strict=True):
            with torch.cuda.stream(stream):
                step()
    torch.cuda.synchronize()
    assert not wrong.any()


def test_calls_may_be_in_flight_from_one_graph_to_the_next(bind, gpu):
    experts, calls = bind("plain"), [padded_call(tokens, gpu) for tokens in (16, 3)]
    first, pending = captured(lambda: experts.send(*calls[0]))
    second, results = captured(lambda: [experts(*calls[1]), pending.wait()])
    for _ in range(3):
        first.replay()
        second.replay()
        for call, out in zip(calls, reversed(results), strict=True):
            check("plain", call, out)


def test_a_call_may_be_waited_for_on_another_stream(bind, gpu):
    experts, call = bind("plain"), padded_call(70, gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        pending = experts.send(*call)
    check("plain", call, pending.wait())


def test_a_call_does_not_wait_for_the_gpu(bind, gpu):
    experts, call = bind("plain"), padded_call(70, gpu)
    experts(*call)
    torch.cuda._sleep(400_000_000)
    slept = torch.cuda.current_stream().record_event()
    out = experts(*call)
    assert not slept.query()
    check("plain", call, out)


def test_a_layer_that_was_bound_for_a_gpu_also_takes_cpu_tensors(clients, gpu):
    call = padded_call(5, gpu)
    out = clients[0].bind("plain")(*(tensor.cpu() for tensor in call))
    assert torch.equal(out, in_process("plain", *call).cpu())


def test_a_w4a4_layer_is_sent_packed_x(clients, device):
    experts, call = clients[0].bind("w4a4", max_tokens=16, device=device), padded_call(16, device)

    def received():
        return Scrape(clients[0].servers[1]).total("received_bytes_total", operation="moe")

    before = received()
    experts(*call).cpu()
    assert received() - before == 16 * (HIDDEN // 2 + HIDDEN // 16 + 2 * 8)


def test_the_async_client_binds_too(clients, device):
    async def run(call):
        async with AsyncClient(clients[0].servers[0].address) as client:
            out = (await client.bind("plain", device=device))(*call)
        client.check()
        return out

    call = padded_call(5, device)
    check("plain", call, asyncio.run(run(call)))  # Closing has let the call finish.


@pytest.mark.parametrize(
    ("code", "said", "layer", "options"),
    [
        ("NOT_FOUND", "'absent'", "absent", {}),
        ("INVALID_ARGUMENT", "layer must be a name", 3, {}),
        ("INVALID_ARGUMENT", "max_tokens: it is 0", "plain", {"max_tokens": 0}),
        ("INVALID_ARGUMENT", "max_tokens", "plain", {"max_tokens": 2.5}),
        ("INVALID_ARGUMENT", "under 2**31 values", "plain", {"max_tokens": 2**23}),
        ("INVALID_ARGUMENT", "memory is 'gpu'", "plain", {"memory": "gpu"}),
        ("INVALID_ARGUMENT", "device is 'gpu'", "plain", {"device": "gpu"}),
        ("INVALID_ARGUMENT", "device is meta", "plain", {"device": "meta"}),
        ("INVALID_ARGUMENT", "call_timeout is nan", "plain", {"call_timeout": torch.nan}),
        ("FAILED_PRECONDITION", "requires version abc", "plain", {"version": "abc"}),
    ],
)
def test_a_bad_binding_is_refused(clients, code, said, layer, options):
    with refused(code, said):
        clients[0].bind(layer, **options)


def test_a_weight_set_cannot_be_bound(clients):
    clients[0].put_weights("set", random_nvfp4(2, 16, 32))
    with refused("INVALID_ARGUMENT", "'set' is a weight set"):
        clients[0].bind("set")


def test_a_bad_call_raises_at_once_and_spoils_nothing(clients, device):
    experts = clients[0].bind("plain", max_tokens=16, device=device)
    x, ids, weights = call = padded_call(4, device)
    for said, bad in [
        ("float32", (x.float(), ids, weights)),
        ("16", (x[:, :16], ids, weights)),
        ("topk_ids has shape [3, 2]", (x, ids[1:], weights[1:])),
        ("topk_ids must be int32 or int64", (x, weights, weights)),
        ("must be on one device", (x, ids.to("meta"), weights)),
        ("x must be a float16 or bfloat16 tensor", (None, ids, weights)),
    ]:
        with refused("INVALID_ARGUMENT", said):
            experts(*bad)
    check("plain", call, experts(*call))
