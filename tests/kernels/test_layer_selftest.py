"""The self-test of whole layers passes sound kernels, and finds faults planted in their sources."""

import pytest
import torch

from fp4serve_client import Client, Error
from fp4serve_kernels import DeviceError, grouped_gemm, prepare
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._dispatch.selftest.child import check_kernel
from fp4serve_kernels._moe import cpu
from fp4serve_kernels._moe.selftest.gate_up import kernel_cases
from fp4serve_kernels._moe.selftest.layers import layer_cases
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils.devices import CPU
from fp4serve_server.cli.local import LocalServer
from tests.support.injection import sources_with
from tests.support.inputs import random_nvfp4
from tests.support.interpreted import B200
from tests.support.kernels import SM90, Kernel
from tests.support.layers import random_layer
from tests.support.reference import Product
from tests.support.server import fp4serve


def layers_on(kernel):
    return check_kernel(kernel.variants, layer_cases(kernel.device, [kernel.layout]))


def test_sound_layers_pass(native_kernel):
    assert layers_on(native_kernel).outcome == "passed"


@pytest.mark.parametrize("seed", range(3))
def test_the_last_bits_of_a_sum_fail_no_case(seed, monkeypatch):
    """A GPU sums in another order and has its own exponential, which must not cost it layers."""
    cases, exact = layer_cases(CPU, []), cpu.apply_activation
    noise = torch.Generator().manual_seed(seed)

    def perturbed(activation, sums):
        return exact(activation, sums + torch.randn(sums.shape, generator=noise) * 2.0**-19)

    monkeypatch.setattr(cpu, "apply_activation", perturbed)
    for case, other in zip(cases, layer_cases(CPU, []), strict=True):
        case.check(other._expected.out)


# Each has a file in csrc/moe/, an edit, the kernel for the GEMMs, and the case that must notice.
FAULTS = {
    "the sort's second pass": (
        "route.cuh",
        {"[&](unsigned slot, int expert) {": "[&](unsigned slot, int expert) {\n"
         "if (slot >= 8192) expert = kPadding;"},
        "sm100",
        "many slots",
    ),
    "a router weight on x": (
        "gather.cuh", {"value *= weight;": "value *= 1 + 0 * weight;"}, "sm100", "one router weight"
    ),
    "a scale for each token": (
        "gather.cuh", {"per_token ? token : 0": "per_token ? 0 : 0"}, "sm100", "a scale for each"
    ),
    "padding counted as clipped": (
        "gather.cuh", {"bool routed = false;": "bool routed = true;"}, "sm100", "swiglu in float16"
    ),
    "a packed block's scale": (
        "quantize.cuh", {"[index / 2] = scale;": "[index / 2] = scale & ~1;"}, "sm100", "swiglu in"
    ),
    "dequantised rows": (
        "quantize.cuh", {">(codes, scale);": ">(codes, scale & ~1);"}, "portable", "swiglu in"
    ),
    "geglu": ("activate.cuh", {"0.70710678f": "0.6f"}, "portable", "geglu in"),
    "geglu_tanh": ("activate.cuh", {"1.5957691f": "1.4f"}, "portable", "geglu_tanh in"),
    "relu2": ("activate.cuh", {"* clamp_min(value, 0)": "* 1"}, "sm100", "relu2 in"),
    "a row's second CTA": (
        "params.cuh", {"ctas_per_row * blockDim.x +": "ctas_per_row * 0 +"}, "sm100", "wide tokens"
    ),
    "a stray id": ("combine.cuh", {"? NAN :": "? 0 :"}, "portable", "swiglu in float16"),
}  # fmt: skip


@pytest.mark.nvcc
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_small_kernel_is_found(fault, monkeypatch, tmp_path):
    file, edits, backend, case = FAULTS[fault]
    sources = sources_with(tmp_path, f"moe/{file}", edits)
    only = {"sm100": "sm100-64x128", "portable": "portable-16x64"}[backend]
    outcome, detail = layers_on(
        Kernel(backend, True, only).require(monkeypatch, moe_sources=sources)
    )
    assert (outcome, detail[: len(case)]) == ("wrong", case)


@pytest.mark.nvcc
def test_a_kernel_that_is_wrong_only_in_its_fused_epilogue_fails(monkeypatch, tmp_path):
    edits = {"swiglu(params, gate.y, up.y)": "swiglu(params, gate.y, up.y) * 1.01f"}
    sources = sources_with(tmp_path, "common/accumulators.cuh", edits)
    options = {"sources": sources, "instance": 2 * SM90.index("sm90-32x256")}
    kernel = Kernel("sm90", True, "sm90-32x256").require(monkeypatch, **options)
    outcome, detail = check_kernel(kernel.variants[:1], kernel_cases(CPU, [Layout.FRAGMENTS]))
    assert (outcome, detail.partition(":")[0]) == ("wrong", "fused swiglu")


@pytest.mark.nvcc
def test_a_b200_whose_layers_fail_refuses_them_and_still_multiplies(
    monkeypatch, tmp_path, fresh_choices
):
    file, edits, *_ = FAULTS["a packed block's scale"]  # Only the FP4 tensor cores meet this.
    gpu = B200(2, moe_sources=sources_with(tmp_path, f"moe/{file}", edits))
    gpu.install(monkeypatch.setattr).in_children(monkeypatch, tmp_path)

    doctor = fp4serve("doctor", "--device", "cpu", COLUMNS="200")
    rows = [line.split()[1:4:2] for line in doctor.stdout.splitlines() if line.startswith("| moe")]
    assert rows == [["moe-sm100", "wrong"], ["moe-portable", "passed"]], doctor.stderr
    assert "Layers   refused" in doctor.stdout
    assert doctor.returncode == 1

    layer = random_layer(2, 32, 16)
    with pytest.raises(
        DeviceError, match=r"(?s)MoE layers did not pass.*moe-sm100: wrong \(swiglu"
    ):
        prepare(layer, "cpu")
    assert prepare(layer, "cpu", kernel="portable").activations == "16bit"
    assert len(available_kernels(CPU, None).names) == 7
    a, w = random_nvfp4(9, 64), random_nvfp4(2, 24, 64)
    Product(a, w, [4, 5]).check(grouped_gemm(a, prepare(w, "cpu"), [4, 5]))

    with LocalServer("cpu") as server, Client(server.address) as client:
        assert [each.name for each in client.info().excluded_kernels] == ["moe-sm100"]
        assert "testing" not in server.log()
        client.put_weights("w", w)
        Product(a, w, [4, 5]).check(client.grouped_gemm(a, "w", [4, 5]))
        with pytest.raises(Error, match=r"(?s)FAILED_PRECONDITION: MoE layers did not.*moe-sm100"):
            client.put_weights("layer", layer)
        assert "MoE layers are refused by the self-test moe-sm100: wrong" in server.log()
