"""Humming, in each of the ways that might be its fastest."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.runtime import random_nvfp4

# Its fastest configuration for each named shape on an H100, from a sweep of about 30.
_TUNED = json.loads(Path(__file__).with_name("humming_h100.json").read_text())
_GEMM_TYPE = "grouped_contiguous"
_COMPUTE = json.dumps({"gemm_type": _GEMM_TYPE})

# Multiples of N and K. It refuses a shape that its tiles do not divide, and the first is its
# smallest tile. The second is what serving engines give it, and lets it choose wider ones.
Padding = tuple[int, int]
_LEAST, _USUAL = (128, 64), (256, 128)


class Way(NamedTuple):
    padding: Padding
    overlaps: bool  # by programmatic dependent launch

    @property
    def name(self) -> str:
        return (
            f"humming{'_padded' * (self.padding != _LEAST)}_{'pdl' if self.overlaps else 'plain'}"
        )


WAYS = (Way(_LEAST, False), Way(_LEAST, True), Way(_USUAL, False), Way(_USUAL, True))


class Need(NamedTuple):
    """A GEMM that a run will ask for."""

    shape: str
    rows: int
    weights: tuple[int, int, int]
    dtype: torch.dtype


def ways(*weights: tuple[int, int, int]) -> list[Way]:
    fits = not any(n % _USUAL[0] or k % _USUAL[1] for _, n, k in weights)
    return [way for way in WAYS if way.padding == _LEAST or not fits]


def prepare(w: NVFP4Tensor, dtype: torch.dtype, padding: Padding) -> Any:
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


def gemm(layer: Any, shape: str, rows: int, way: Way) -> Callable[..., Tensor]:
    """Takes rows, `expert_layout`, which is the E + 1 offsets of their groups, and `outputs`."""
    tuning = _tuning(layer.humming_config, shape, rows, way)
    return partial(layer, compute_config=_COMPUTE, tuning_config=tuning)


def compile_ahead(needs: Iterable[Need], device: torch.device) -> None:
    """All at once, where first use would take seconds for each. Its compilers are processes.

    Whatever fails here fails again at first use, and is reported there.
    """
    configs: dict[object, Any] = {}
    started: set[tuple[str, str]] = set()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for shape, rows, weights, dtype in needs:
            for way in ways(weights):
                with contextlib.suppress(Exception):
                    if (key := (weights, dtype, way.padding)) not in configs:
                        w = random_nvfp4(*weights, device=device)
                        configs[key] = prepare(w, dtype, way.padding).humming_config
                    job = configs[key].to_str(), _tuning(configs[key], shape, rows, way)
                    if job not in started:
                        started.add(job)
                        pool.submit(_compile, *job, device)


def _compile(layer: str, tuning: str, device: torch.device) -> None:
    from humming.kernel.humming import HummingKernel

    HummingKernel.prepare_kernels(layer, _COMPUTE, tuning, device)


def _tuning(layer_config: Any, shape: str, rows: int, way: Way) -> str:
    """By default, what its own table of row ranges would give a call with these rows in all."""
    if (config := _TUNED.get(shape)) is None:
        from humming.tune import get_heuristics_config

        config = get_heuristics_config(layer_config, rows, gemm_type=_GEMM_TYPE)
    # Its GEMM takes this from here. A call's own `use_pdl` reaches only its quantiser.
    return json.dumps(config | {"use_pdl": way.overlaps})
