"""Humming's grouped GEMM, in each configuration that might be its fastest."""

import contextlib
import importlib.util
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.runtime import HOPPER, random_nvfp4
from fp4serve_server.cli.bench.cold_l2 import WeightPool
from fp4serve_server.cli.bench.comparisons import capability
from fp4serve_server.cli.bench.config import Step
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, gemm_shape

# This holds Humming's fastest tuning for each named shape on an H100, from a sweep of about 30.
_TUNED = json.loads(Path(__file__).with_name("humming_h100.json").read_text())
_GEMM_TYPE = "grouped_contiguous"
_COMPUTE = json.dumps({"gemm_type": _GEMM_TYPE})

# Humming refuses a shape that its tiles do not divide, so N and K are padded to these multiples.
Padding = tuple[int, int]
_SMALLEST_TILE = (128, 64)
_WIDE = (256, 128)  # Serving engines use this padding, which allows wider tiles.


class HummingConfig(NamedTuple):
    padding: Padding
    use_pdl: bool

    @property
    def name(self) -> str:
        padded = "_padded" if self.padding == _WIDE else ""
        return f"humming{padded}_{'pdl' if self.use_pdl else 'plain'}"


CONFIGS = [HummingConfig(pad, pdl) for pad in (_SMALLEST_TILE, _WIDE) for pdl in (False, True)]


def runs_on(device: torch.device) -> bool:
    return capability(device) == HOPPER and importlib.util.find_spec("humming") is not None


def configs_for(*weights: tuple[int, int, int]) -> list[HummingConfig]:
    needs_padding = any(n % _WIDE[0] or k % _WIDE[1] for _, n, k in weights)
    return [config for config in CONFIGS if config.padding != _WIDE or needs_padding]


def gemms(
    pool: WeightPool, copy: int, shape: str, a: Tensor, config: HummingConfig
) -> list[Callable[..., Tensor]]:
    """Return a GEMM for each of the pool's weights, tuned for inputs like `a`."""
    layers = pool.get(
        ("humming", config.padding, copy),
        lambda: [_prepare(w, a.dtype, config.padding) for w in pool.weights],
    )
    return [gemm(layer, shape, len(a), config) for layer in layers]


def gemm(layer: Any, shape: str, rows: int, config: HummingConfig) -> Callable[..., Tensor]:
    """The result takes the rows, their groups' E + 1 offsets as `expert_layout`, and `outputs`."""
    tuning = _tuning(layer.humming_config, shape, rows, config)
    return partial(layer, compute_config=_COMPUTE, tuning_config=tuning)


def precompile(steps: Sequence[Step], device: torch.device) -> None:
    """Compile all the steps' kernels at once. Threads suffice, as the compilers are processes."""

    @cache
    def layer_config(weights: tuple[int, int, int], dtype: str, padding: Padding) -> Any:
        w = random_nvfp4(*weights, device=device)
        return _prepare(w, getattr(torch, dtype), padding).humming_config

    @cache  # Each kernel is submitted only once.
    def submit(layer: str, tuning: str) -> None:
        from humming.kernel.humming import HummingKernel

        pool.submit(HummingKernel.prepare_kernels, layer, _COMPUTE, tuning, device)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for step in steps:
            moe = LAYER_SHAPES.get(step.shape)
            if moe and step.part == "host":
                continue
            rows = moe.tokens * moe.top_k if moe else sum(gemm_shape(step.shape).group_sizes)
            for weights in step.weights:
                for config in configs_for(weights):
                    with contextlib.suppress(Exception):  # It is reported at first use.
                        layer = layer_config(weights, step.dtype, config.padding)
                        submit(layer.to_str(), _tuning(layer, step.shape, rows, config))


def _prepare(w: NVFP4Tensor, dtype: torch.dtype, padding: Padding) -> Any:
    from humming.layer import HummingLayer

    experts, n, k = w.shape
    with w.device:
        layer = HummingLayer(
            shape_n=n,
            shape_k=k,
            num_experts=experts,
            pad_n_to_multiple=padding[0],
            pad_k_to_multiple=padding[1],
            torch_dtype=dtype,
            weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
        )
    scales = torch.as_tensor(w.global_scale).expand(experts)
    layer.load_from_tensors({"weight": w.data, "weight_scale": w.scales, "weight_scale_2": scales})
    layer.transform()
    return layer


def _tuning(layer_config: Any, shape: str, rows: int, config: HummingConfig) -> str:
    tuning = _TUNED.get(shape)
    if tuning is None:
        from humming.tune import get_heuristics_config

        tuning = get_heuristics_config(layer_config, rows, gemm_type=_GEMM_TYPE)
    # The GEMM reads `use_pdl` from here. A call's own argument reaches only the quantiser.
    return json.dumps(tuning | {"use_pdl": config.use_pdl})
