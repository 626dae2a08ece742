"""Every kind of thing that a store holds, made without randomness, and calls that check each."""

import math

import torch

from fp4serve_kernels import MoELayer, NVFP4Tensor
from tests.support.inputs import random_rows
from tests.support.layers import LayerOutput, random_call
from tests.support.reference import Product


def _pattern(shape, start, step, period):
    return ((start + step * torch.arange(math.prod(shape))) % period).view(shape)


def _matrices(start, *shape, global_scale=2.0**-6):
    *lead, k = shape
    codes = _pattern((*lead, k // 2), start, 37, 251).to(torch.uint8)
    scales = (_pattern((*lead, k // 16), start, 5, 13) + 50).to(torch.uint8)
    return NVFP4Tensor(codes, scales.view(torch.float8_e4m3fn), global_scale)


def _bias(start, *shape):
    return _pattern(shape, start, 3, 17) / 16 - 0.5


def catalogue():
    """By name, each with its bias. tests/data/store_v1 holds these, so they must never change."""
    each = torch.tensor([2.0**-6, 0.0234375]).view(2, 1, 1)
    gated = {"gate": _matrices(4, 2, 16, 32), "up": _matrices(5, 2, 16, 32, global_scale=each)}
    gated["down"] = _matrices(6, 2, 32, 16)
    biases = {f"{name}_bias": _bias(7, *w.shape[:2]) for name, w in gated.items()}
    rules = {"activation": "swiglu_oai", "limit": 1.5, "alpha": 1.25, "first_expert": 6}
    scales = {"input_scale": 2.0**-9, "down_input_scale": torch.tensor([2.0**-10, 2.0**-11])}
    large = gated | {"gate": _matrices(4, 2, 16, 32, global_scale=0.5)}  # past the default limit
    plain = {"up": _matrices(8, 3, 16, 32), "down": _matrices(9, 3, 32, 16)}
    return {
        "matrix": (_matrices(1, 5, 48), None),
        "../experts é": (_matrices(2, 2, 7, 32, global_scale=each), _bias(3, 2, 7).bfloat16()),
        "model.layers.0": (MoELayer(**gated | biases | rules), None),
        "model.layers.1": (MoELayer(**gated | scales), None),
        "defaults": (MoELayer(**large, activation="swiglu_oai"), None),
        "ungated": (MoELayer(**plain, activation="relu2", router_weight_on_input=True), None),
    }


def check_served(client, name, held, bias):
    if isinstance(held, MoELayer):
        call = random_call(20, held, 1)
        LayerOutput(held, *call).check(client.moe(name, *call), name)
    else:
        sizes = [3] * (held.shape[0] if len(held.shape) == 3 else 1)
        a = random_rows(sum(sizes), held.shape[-1])
        Product(a, held, sizes, bias).check(client.grouped_gemm(a, name, sizes), name)
