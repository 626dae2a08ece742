"""Whole layers run on every kernel, and are compared with float64 and with worked examples."""

import ctypes
import dataclasses
from types import SimpleNamespace

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor, quantize
from fp4serve_kernels._moe import gpu
from fp4serve_kernels._moe.layer import ACTIVATIONS
from fp4serve_kernels._native import library
from tests.support.inputs import OUTPUT_TYPES
from tests.support.kernels import Kernel
from tests.support.layers import (
    LayerOutput,
    identity,
    identity_layer,
    random_layer,
    random_routing,
)

both_formats = pytest.mark.parametrize("fp4", [False, True], ids=["16bit", "fp4"])


@pytest.fixture(
    params=[
        pytest.param(False, id="gpu", marks=pytest.mark.gpu),
        pytest.param(True, id="interpreted", marks=pytest.mark.nvcc),
    ]
)
def sm90(request, monkeypatch):
    return Kernel("sm90", interpreted=request.param).require(monkeypatch)


def tokens_of(count, hidden, dtype=torch.bfloat16):
    return torch.randn(count, hidden).to(dtype)


def alone(tokens, weight=1.0):
    """Every token goes to expert 0."""
    return torch.zeros(tokens, 1, dtype=torch.int32), torch.full((tokens, 1), float(weight))


@both_formats
@pytest.mark.parametrize(
    "config",
    [
        *({"activation": name} for name in ACTIVATIONS),
        {"activation": "swiglu", "limit": 0.75},
        {"activation": "swiglu_oai", "limit": 1.25, "alpha": 0.6},
        {"router_weight_on_input": True},
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
def test_every_activation_with_biases(kernel, config, fp4):
    layer = random_layer(3, 64, 48, fp4=fp4, biases=True, **config)
    kernel.check_layer(layer, tokens_of(12, 64), *random_routing(12, 3, 2))


@both_formats
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "hidden", "inner"),
    [
        (1, 8, 8, 16, 16),
        (11, 6, 3, 160, 80),
        (10, 2, 2, 64, 352),
        (10, 24, 22, 32, 16),  # A thread cannot take this many slots at once.
        (3, 2, 1, 2064, 16),  # A token needs more than one CTA.
        (3, 2, 1, 16, 2064),
        (150, 2, 1, 32, 32),  # An expert needs more than one tile.
        (4, 1024, 3, 16, 16),
    ],
    ids=str,
)
def test_shapes(kernel, tokens, experts, top_k, hidden, inner, fp4):
    layer = random_layer(experts, hidden, inner, fp4=fp4)
    ids, weights = random_routing(tokens, experts, top_k)
    ids[0, 0] = experts - 1
    kernel.check_layer(layer, tokens_of(tokens, hidden), ids, weights)


def test_more_slots_than_the_sort_takes_at_once(kernel):
    ids, weights = random_routing(9, 1000, 1000)
    ids[ids > 3] = -1
    ids[-1, -1] = 2
    kernel.check_layer(random_layer(4, 16, 16), tokens_of(9, 16), ids, weights)


@both_formats
@pytest.mark.parametrize(
    ("values", "ids", "weights", "out"),
    [
        (torch.float16, torch.int32, torch.float16, torch.float16),
        (torch.float16, torch.int64, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.int32, torch.bfloat16, torch.float16),
        (torch.bfloat16, torch.int64, torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_dtypes(kernel, values, ids, weights, out, fp4):
    layer = random_layer(4, 32, 32, fp4=fp4, first_expert=100)
    routing = random_routing(10, 4, 2, first=100)
    x = tokens_of(10, 32, values)
    kernel.check_layer(layer, x, routing[0].to(ids), routing[1].to(weights), out)


@both_formats
@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("scale_on_device", [False, True])
def test_packed_x_is_used_as_sent(kernel, fp4, on_input, scale_on_device):
    layer = random_layer(3, 80, 32, fp4=fp4, biases=True, router_weight_on_input=on_input)
    x, routing = quantize(tokens_of(10, 80), 0.01), random_routing(10, 3, 2)
    call = kernel.layer_call(layer, x, *routing)
    if scale_on_device:
        call.x_global_scale = torch.tensor(0.01, device=kernel.device)
    for name in kernel.layer_runs(call):
        LayerOutput(layer, x, *routing).check(call.out, name)


@pytest.mark.parametrize("on_input", [False, True])
def test_each_packed_token_may_have_its_own_global_scale(kernel, on_input):
    layer = random_layer(3, 80, 32, router_weight_on_input=on_input)
    x, (ids, weights) = quantize(tokens_of(4, 80), 0.01), random_routing(4, 3, 2)
    call, scales = kernel.layer_call(layer, x, ids, weights), [0.01, 0.002, 0.03, 0.0001]
    call.x_global_scale, call.token_scales = 1.0, torch.tensor(scales, device=kernel.device)
    for name in kernel.layer_runs(call):
        for token, scale in enumerate(scales):
            one = slice(token, token + 1)
            rows = NVFP4Tensor(x.data[one], x.scales[one], scale)
            LayerOutput(layer, rows, ids[one], weights[one]).check(call.out[one], name)


def test_a_lone_router_weight_on_the_input_comes_before_the_quantiser(kernel):
    """Llama 4's input scales are calibrated on weighted tokens, so unweighted ones would clip."""
    x, (ids, weights) = tokens_of(20, 64), random_routing(20, 3, 1)
    weights /= 4
    ids[0], weights[0] = -1, torch.nan
    scales = {"input_scale": (x * weights)[1:].abs().max() / 2688, "down_input_scale": 0.01}
    layer = random_layer(3, 64, 32, biases=True, router_weight_on_input=True, **scales)
    call = kernel.layer_call(layer, x, ids, weights)
    for name in kernel.layer_runs(call):
        LayerOutput(layer, x, ids, weights).check(call.out, name)
        assert call.clipped.tolist() == [0, 0], name


def test_a_bias_on_one_projection_only(kernel):
    layer = dataclasses.replace(random_layer(2, 32, 16), up_bias=torch.randn(2, 16))
    kernel.check_layer(layer, tokens_of(4, 32), *random_routing(4, 2, 2))


@both_formats
@pytest.mark.parametrize("dtype", OUTPUT_TYPES[:2], ids=str)
def test_it_rounds_where_it_is_defined_to(kernel, dtype, fp4):
    """One rounding more or fewer would change about a third of the values."""
    layer, x = random_layer(1, 32, 32, fp4=fp4), tokens_of(40, 32, dtype)
    expected = LayerOutput(layer, x, *alone(40)).exact.float()
    for name, out in kernel.layer_results(layer, x, *alone(40)):
        assert torch.equal(out, out.to(dtype).float()), name
        assert (out == expected).float().mean() > 0.95, name


def test_the_combine_is_float32_in_slot_order(kernel):
    layer = identity_layer(3, gate=None, activation="relu2")
    ids, weights = torch.tensor([[2, 0, 1], [2, 1, 0]]), torch.tensor([2.0**24, 1, -(2.0**24)])
    weights = torch.stack([weights, weights[[0, 2, 1]]])
    for name, out in kernel.layer_results(layer, torch.ones(2, 16).bfloat16(), ids, weights):
        assert out.tolist() == [[0] * 16, [1] * 16], name


def workspace_after(monkeypatch, run_layer):
    """Return the bytes of each GEMM's spans, copied before the workspace is freed."""
    plans, copies, make_plan, call = [], [], gpu._plan, library.call

    def copying(device, function, nbytes=0):
        def launch(index, stream, workspace):
            message = function(index, stream, workspace)
            copies.append(bytes_at(workspace, nbytes, device))
            return message

        call(device, launch if nbytes else function, nbytes)

    def sparing_the_gathered_rows(*form):
        plan = make_plan(*form)
        spans = list(plan.down.spans)
        spans[3] = results = spans[3]._replace(offset=plan.workspace_bytes)
        down = plan.down._replace(spans=tuple(spans))
        plans.append(plan._replace(down=down, workspace_bytes=results.offset + results.nbytes))
        return plans[0]

    monkeypatch.setattr(gpu, "_plan", sparing_the_gathered_rows)
    monkeypatch.setattr(library, "call", copying)
    run_layer()
    return [[copies[0][at : at + size] for at, size in stage.spans] for stage in plans[0][:2]]


def bytes_at(address, nbytes, device):
    if device.type == "cpu":
        return torch.frombuffer(bytearray(ctypes.string_at(address, nbytes)), dtype=torch.uint8)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device).cpu()


@pytest.mark.parametrize("input_scale", [1.0, 0.0123])
def test_the_quantisers_give_the_bits_of_quantize(native_kernel, monkeypatch, input_scale):
    """Both GEMMs' inputs include ties, subnormal scales, clipping and non-finite values."""
    ties = torch.tensor([6, 0.25, -0.75, 1.25, 1.75, -2.5, 3.5, 5] * 2)
    edges = torch.stack([ties * size for size in (1, 0, 2**-9, 2**-11, 1.0625, 1.1875, 448, 999)])
    wide = torch.randn(88, 16) * torch.logspace(-4, 4, 88)[:, None]
    x = torch.cat([edges, wide]).view(24, 64).bfloat16()
    x[12, 3], x[13, 20] = torch.nan, -torch.inf
    down_scales = torch.rand(24) + 0.01
    scales = {"input_scale": input_scale, "down_input_scale": down_scales}
    layer = random_layer(24, 64, 48, activation="relu2", **scales)

    call = native_kernel.layer_call(layer, x, torch.arange(24)[:, None], torch.ones(24, 1))
    gate_up, down = workspace_after(monkeypatch, lambda: next(native_kernel.layer_runs(call)))
    # Each token has an expert, and so a row, to itself.
    activated = gate_up[3].view(torch.float32).view(24, 48).relu().square().bfloat16()
    wanted = (quantize(x, input_scale), quantize(activated[:, None], down_scales))
    for (rows, scales, *_), packed in zip((gate_up, down), wanted, strict=True):
        if native_kernel.fp4_only:
            assert torch.equal(rows, packed.data.flatten())
            assert torch.equal(scales, packed.scales.view(torch.uint8).flatten())
        else:
            values = NVFP4Tensor(packed.data, packed.scales).dequantize().flatten()
            given = rows.view(torch.bfloat16).float()
            torch.testing.assert_close(given, values, rtol=0, atol=0, equal_nan=True)


def test_clipped_blocks_are_counted(kernel):
    scales = {"input_scale": 1.0, "down_input_scale": torch.tensor([1.0, 1e4])}
    layer = identity_layer(2, gate=None, activation="relu2", **scales)
    x = torch.tensor([6, 60, 2688, 2780, 6000, 6000, torch.inf]).bfloat16()[:, None].expand(-1, 16)
    ids = torch.tensor([[0, 1], [0, 1], [0, 0], [1, -1], [1, 1], [-1, -1], [0, 1]])
    call = kernel.layer_call(layer, x, ids, torch.ones(7, 2))
    for name in kernel.layer_runs(call):
        assert call.clipped.tolist() == [1, 3], name  # 6000 clips; so do 60² and both 2688².


@both_formats
def test_repeated_ids_each_count(kernel, fp4):
    ids = torch.tensor([[1, 1, 1], [0, 1, 0]])
    kernel.check_layer(random_layer(2, 32, 16, fp4=fp4), tokens_of(2, 32), ids, torch.rand(2, 3))


@both_formats
def test_no_tokens_and_only_padding(kernel, fp4):
    layer = random_layer(2, 32, 16, fp4=fp4, biases=True)
    for tokens in (0, 3):
        routing = (torch.full((tokens, 2), -1), torch.ones(tokens, 2))
        for name, out in kernel.layer_results(layer, tokens_of(tokens, 32), *routing):
            assert torch.equal(out, torch.zeros(tokens, 32)), name


@pytest.mark.parametrize("bad", [7, 12, -2, 2**31 - 1, -(2**31), 2**32 + 8, 2**32 - 1, -(2**63)])
def test_an_id_that_the_host_never_saw_spoils_only_its_token(native_kernel, bad):
    layer, x = random_layer(4, 32, 16, fp4=True, first_expert=8), tokens_of(3, 32)
    ids, weights = random_routing(3, 4, 2, first=8)
    expected = LayerOutput(layer, x[::2], ids[::2], weights[::2])
    ids[1, 1], weights[1, 1] = bad, 0
    ids = ids.int() if -(2**31) <= bad < 2**31 else ids
    name, out = next(native_kernel.layer_results(layer, x, ids, weights))
    assert out[1].isnan().all(), name
    expected.check(out[::2], name)


# Each of these is a fault that users met in another NVFP4 system.
@pytest.mark.parametrize(
    ("changes", "x", "weight", "right"),
    [
        pytest.param({"up": identity(0.25)}, 2, 1, 0.881, id="gate and up keep their own scales"),
        pytest.param({"router_weight_on_input": True}, 2, 0.5, 0.731, id="weight on the input"),
        pytest.param({}, 2, 2.5, 8.808, id="no factor and no renormalising"),
        pytest.param({"limit": 10}, 12, 1, 99.995, id="clamped"),
        pytest.param({"activation": "swiglu_oai"}, 12, 1, 56.0, id="gpt-oss is clamped"),
    ],
)
def test_results_worked_by_hand(kernel, changes, x, weight, right):
    rows = torch.full((1, 16), x, dtype=torch.bfloat16)
    for given in (rows, quantize(rows, x / 6)):
        for name, out in kernel.layer_results(identity_layer(**changes), given, *alone(1, weight)):
            assert out.flatten().tolist() == pytest.approx([right] * 16, rel=0.01), name


@both_formats
@pytest.mark.parametrize("activation", ["swiglu_oai", "relu2"])  # Their clamps must keep a NaN.
def test_nan_tokens_spoil_no_others(kernel, fp4, activation):
    layer, x = random_layer(2, 32, 32, fp4=fp4, activation=activation), tokens_of(4, 32)
    routing = random_routing(4, 2, 2)
    clean = {name: out.clone() for name, out in kernel.layer_results(layer, x, *routing)}
    x[2:] = torch.nan
    for name, out in kernel.layer_results(layer, x, *routing):
        assert torch.equal(out[:2], clean[name][:2]), name
        assert out[2:].isnan().all(), name


@both_formats
@pytest.mark.parametrize("on_input", [False, True])
def test_padding_is_never_an_index_and_its_weight_is_never_used(kernel, fp4, on_input):
    layer = random_layer(3, 32, 16, fp4=fp4, biases=True, router_weight_on_input=on_input)
    x, ids = tokens_of(2, 32), torch.tensor([[1, -1], [-1, -1]])
    x[1] = torch.nan
    weights = torch.where(ids < 0, torch.nan, 0.5)
    expected = LayerOutput(layer, x[:1], ids[:1, :1], weights[:1, :1])
    for name, out in kernel.layer_results(layer, x, ids, weights):
        expected.check(out[:1], name)
        assert out[1].tolist() == [0] * 32, name


@both_formats
def test_the_same_call_gives_the_same_bits(kernel, fp4):
    layer = random_layer(8, 64, 32, fp4=fp4)
    call = kernel.layer_call(layer, tokens_of(1, 64), *random_routing(1, 8, 8))
    seen = {}
    for _ in range(2 if kernel.interpreted else 100):
        for name in kernel.layer_runs(call):
            assert torch.equal(seen.setdefault(name, call.out.clone()), call.out), name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("config", [{"limit": 1.5}, {"activation": "swiglu_oai"}], ids=str)
def test_swiglu_in_the_gemm_gives_the_bits_of_swiglu_after_it(sm90, config, dtype):
    """Batch invariance rests on this, since only the wide kernels apply it themselves."""
    assert {variant.fuses_swiglu for variant in sm90.variants} == {False, True}
    layer = random_layer(2, 64, 272, biases=True, **config)
    given = (3 * tokens_of(40, 64, dtype), *random_routing(40, 2, 2))
    first, *others = (out.clone() for _, out in sm90.layer_results(layer, *given))
    LayerOutput(layer, *given).check(first)
    assert [torch.equal(out, first) for out in others] == [True, True, True]


def test_the_reference_can_fail():
    layer, x, routing = (
        random_layer(4, 32, 32, fp4=True),
        tokens_of(20, 32),
        random_routing(20, 4, 2),
    )
    right = LayerOutput(layer, x, *routing)
    right.check(right.exact.bfloat16())
    for changes in (
        {"gate": layer.up, "up": layer.gate},
        {"input_scale": layer.input_scale.min()},
        {"down_input_scale": layer.down_input_scale.max()},
        {"input_scale": None},
        {"activation": "geglu"},
    ):
        wrong = LayerOutput(dataclasses.replace(layer, **changes), x, *routing)
        with pytest.raises(AssertionError):
            right.check(wrong.exact.float())
