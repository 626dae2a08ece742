"""These tests cover what the public `moe` and `prepare` accept and refuse, eager or compiled."""

import dataclasses
import re

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor, moe, prepare, quantize
from fp4serve_kernels._moe import run
from fp4serve_kernels._operands.sample import random_nvfp4
from tests.support.bad_layers import BAD_CALLS, BAD_LAYERS
from tests.support.inputs import DISGUISES
from tests.support.layers import LayerOutput, format_of, random_call, random_layer, random_routing


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("b200", marks=pytest.mark.nvcc),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def target(request):
    """Return a device, and the activations that it gives a layer with input scales by default."""
    if request.param == "b200":
        request.getfixturevalue("b200")
        return "cpu", "fp4"
    is_b200 = request.param == "cuda" and torch.cuda.get_device_capability() == (10, 0)
    return request.param, "fp4" if is_b200 else "16bit"


@pytest.mark.parametrize(
    ("scales", "asked", "chosen"),
    [
        (True, "auto", None),
        (True, "fp4", "fp4"),
        (True, "16bit", "16bit"),
        (False, "auto", "16bit"),
    ],
)
def test_the_activation_format_is_chosen_and_reported(target, scales, asked, chosen):
    device, default = target
    chosen = chosen or default
    layer = random_layer(4, 64, 32, fp4=scales)
    prepared, given = prepare(layer, device, activations=asked), random_call(20, layer)
    assert (prepared.activations, prepared.shape) == (chosen, (4, 32, 64))
    out = moe(prepared, *given)
    assert (out.dtype, out.device.type) == (torch.bfloat16, "cpu")
    LayerOutput(layer, *given, chosen).check(out)


def test_a_layer_prints_as_one_line_with_its_shapes():
    layer = random_layer(4, 64, 32)
    assert repr(layer) == (
        "MoELayer(up=NVFP4Tensor(shape=[4, 32, 64], device=cpu), "
        "down=NVFP4Tensor(shape=[4, 64, 32], device=cpu), activation='swiglu')"
    )
    assert repr(prepare(layer, "cpu")) == (
        "PreparedLayer(shape=[4, 32, 64], activation=swiglu, activations=16bit, device=cpu)"
    )


def test_fp4_needs_input_scales_and_16_bits_never_read_them():
    with pytest.raises(ValueError, match="input_scale is missing"):
        prepare(random_layer(2, 16, 16), "cpu", activations="fp4")
    layer = random_layer(2, 16, 16, input_scale=torch.inf)
    assert prepare(layer, "cpu", activations="16bit").activations == "16bit"


def test_auto_reads_the_input_scales_only_where_it_uses_them(target):
    device, default = target
    layer = random_layer(2, 16, 16, input_scale=torch.inf)
    if default == "fp4":
        with pytest.raises(ValueError, match=r"input_scale\[0\] is inf"):
            prepare(layer, device)
    else:
        assert prepare(layer, device).activations == "16bit"


def test_inputs_may_be_strided_unaligned_and_need_gradients(device):
    layer = random_layer(4, 32, 16, fp4=True)
    x = torch.randn(10 * 32 + 1, device=device).half()[1:].view(10, 32).requires_grad_()
    ids, weights = (each.to(device).T.contiguous().T for each in random_routing(10, 4, 2))
    prepared = prepare(layer, device, activations="fp4")
    for rows in (x, x.T.contiguous().T):
        out = moe(prepared, rows, ids, weights.requires_grad_())
        assert (out.device, out.dtype, out.requires_grad) == (x.device, torch.float16, False)
        LayerOutput(layer, x.detach(), ids, weights.detach()).check(out)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_inputs_whose_values_are_not_at_their_address(device, disguise):
    layer = random_layer(4, 32, 16)
    prepared, given = prepare(layer, device), [each.to(device) for each in random_call(5, layer)]
    assert torch.equal(moe(prepared, *map(disguise, given)), moe(prepared, *given))


@pytest.mark.parametrize("ambient", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", [torch.Tensor.bfloat16, torch.Tensor.half, quantize])
@pytest.mark.parametrize("fp4", [False, True])
def test_autocast_and_the_default_dtype_change_nothing(device, ambient, form, fp4):
    layer = random_layer(4, 32, 16, fp4=fp4, up_bias=torch.randn(4, 16))
    x, *routing = random_call(10, layer, device=device)
    expected = moe(prepare(layer, device, activations=format_of(fp4)), form(x), *routing)
    torch.set_default_dtype(ambient)  # Serving engines do this.
    try:
        with torch.autocast("cpu", ambient), torch.autocast(device, ambient):
            prepared = prepare(layer, device, activations=format_of(fp4))
            assert torch.equal(moe(prepared, form(x), *routing), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("changes", "said"), BAD_LAYERS, ids=lambda each: str(each)[:40])
def test_a_bad_layer_is_refused_by_name(changes, said):
    layer = dataclasses.replace(random_layer(4, 32, 16, fp4=True), **changes)
    with pytest.raises((TypeError, ValueError), match=re.escape(said)):
        prepare(layer, "cpu", activations="fp4")


@pytest.mark.parametrize(("changes", "said"), BAD_CALLS, ids=lambda each: str(each)[:40])
def test_a_bad_call_is_refused_by_name(device, changes, said):
    layer = random_layer(4, 32, 16)
    given = dict(zip(("x", "topk_ids", "topk_weights"), random_call(3, layer), strict=True))
    with pytest.raises((TypeError, ValueError), match=re.escape(said)):
        moe(prepare(layer, device), **given | changes)


def test_layers_and_weights_are_not_taken_for_each_other():
    layer = random_layer(2, 16, 16)
    with pytest.raises(TypeError, match=r"prepare\(\) makes of a MoELayer, not MoELayer"):
        moe(layer, *random_call(1, layer))
    with pytest.raises(ValueError, match="a layer holds its own"):
        prepare(layer, "cpu", bias=torch.zeros(2, 16))
    with pytest.raises(ValueError, match="activations is for a layer"):
        prepare(layer.up, "cpu", activations="fp4")
    with pytest.raises(ValueError, match="not one of auto, fp4, 16bit"):
        prepare(layer, "cpu", activations="swiglu")


@pytest.mark.parametrize("packed", [False, True])
def test_slices_give_the_same_result(kernel, packed):
    layer = random_layer(4, 48, 16, fp4=True)
    x, ids, weights = random_call(11, layer, top_k=3)
    call = kernel.layer_call(layer, quantize(x) if packed else x, ids, weights)
    name = next(kernel.layer_runs(call))
    whole = call.out.clone()
    call.out.fill_(torch.nan)
    with kernel.choosing(name):
        kernels = run.run_moe_in_slices(call, 4 * 3 * run.moe_slot_bytes(call.layer))
    assert len(kernels) == 2 * 3
    assert torch.equal(call.out, whole)


@pytest.mark.parametrize("packed", [False, True])
def test_it_compiles_into_one_graph(device, packed):
    layer = random_layer(4, 32, 16, fp4=True, limit=2.0)
    prepared = prepare(layer, device, activations="fp4")

    def model(x, ids, weights):
        return moe(prepared, quantize(x) if packed else x, ids, weights) + 1

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        given = random_call(tokens, layer, device=device)
        assert torch.equal(compiled(*given), model(*given))


@pytest.mark.nvcc
def test_a_b200_gives_fp4_to_its_tensor_cores_and_16_bits_to_the_portable_kernel(b200):
    layer = random_layer(2, 64, 32, fp4=True)
    given = random_call(20, layer)
    for activations, backend in (("fp4", "sm100"), ("16bit", "portable")):
        call = run.place(prepare(layer, "cpu", activations=activations), *given, torch.float32)
        assert [name.partition("-")[0] for name in run.run_moe(call)] == [backend] * 2
        LayerOutput(layer, *given, activations).check(call.out)


@pytest.mark.gpu
@pytest.mark.parametrize("fp4", [False, True])
def test_a_graph_follows_its_routing(fp4):
    """Capture fails on any synchronisation, and on a cudaMalloc outside torch's allocator."""
    layer = random_layer(16, 256, 128, fp4=fp4, biases=True)
    prepared = prepare(layer, activations=format_of(fp4))
    given = random_call(100, layer, 4, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = moe(prepared, *given)
    for padded in (0, 90, 0):
        for tensor, new in zip(given, random_call(100, layer, 4), strict=True):
            tensor.copy_(new)
        given[1][:padded] = -1
        graph.replay()
        LayerOutput(layer, *given).check(out)


@pytest.mark.gpu
def test_16_bit_activations_take_six_launches():
    layer = random_layer(16, 256, 128)
    prepared, given = prepare(layer), random_call(100, layer, 4, "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        moe(prepared, *given)
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == 6


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("fp4", [False, True])
def test_skewed_routing_is_right_every_time(gpu_kernel, fp4):
    layer = random_layer(32, 512, 256, fp4=fp4, device="cuda")
    sizes = torch.tensor([4096, 1, 0, 1] * 8)
    ids = torch.arange(32).repeat_interleave(sizes)[torch.randperm(sizes.sum())].view(-1, 2)
    given = (torch.randn(len(ids), 512).bfloat16(), ids, torch.rand(ids.shape))
    call, expected, seen = gpu_kernel.layer_call(layer, *given), LayerOutput(layer, *given), {}
    for _ in range(30):
        for name in gpu_kernel.layer_runs(call):
            assert torch.equal(seen.setdefault(name, call.out.clone()), call.out), name
    for name, out in seen.items():
        expected.check(out, name)


@pytest.mark.gpu
@pytest.mark.large
def test_experts_past_4_gib():
    layer = random_layer(1, 7168, 2048, device="cuda")
    parts = {}
    for name in ("gate", "up", "down"):
        w = random_nvfp4(384, *getattr(layer, name).shape[1:], device="cuda")
        parts[name] = NVFP4Tensor(w.data, w.scales, w.global_scale / 64)
    layer = dataclasses.replace(layer, **parts)
    x, _, weights = random_call(5, layer, 4, "cuda")
    ids = torch.tensor([[74, 147, 293, 383]] * 5)
    LayerOutput(layer, x, ids, weights).check(moe(prepare(layer), x, ids, weights))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("fp4", [False, True])
@pytest.mark.parametrize(("hidden", "inner"), [(8192, 16), (16, 8192)])
def test_more_than_2_to_the_31_values(hidden, inner, fp4):
    layer = random_layer(2, hidden, inner, fp4=fp4, device="cuda")
    few, prepared = random_call(40, layer, 1, "cuda"), prepare(layer, activations=format_of(fp4))
    out = moe(prepared, *(each.repeat(6600, 1) for each in few)).view(6600, 40, hidden)
    LayerOutput(layer, *few).check(out[-1])
    assert (out == out[-1]).all()
